// Activations and their gradients, through cairn_map.
#include "device/storage.h"
#include "ops/map.h"
#include "ops/tables.h"

namespace npu {
namespace {

void map_gelu(Call &call) {
    bool backward = call.inputs() == 3;
    std::string_view kind = call[call.inputs() - 1].toStringView();
    accept_if(kind == "none" || kind == "tanh");
    if (backward)
        MapInputs(call).add(0).add(1).run(kind == "tanh" ? CAIRN_GELU_TANH_BACKWARD
                                                         : CAIRN_GELU_BACKWARD);
    else
        MapInputs(call).add(0).run(kind == "tanh" ? CAIRN_GELU_TANH : CAIRN_GELU);
}

void map_leaky_relu_backward(Call &call) {
    accept_if(!call.flag(3) || call.scalar(2).toDouble() >= 0);
    MapInputs(call).add(0).add(1).add(2).run(CAIRN_LEAKY_RELU_BACKWARD);
}

// For an op whose Scalars must fit its tensors' dtype.
void map_bounded(Call &call) {
    for (size_t i = 1; i < call.inputs(); i++)
        if (!call[i].isTensor())
            value_within(call.scalar(i), call.tensor(0).scalar_type());
    map_strict(call);
}

void map_floating(Call &call) {
    require_floats_alike(call);
    map_bounded(call);
}

// Unlike clamp's, its bounds never promote an integer tensor.
void map_hardtanh(Call &call) {
    accept_if(call.tensor(0).is_floating_point() ||
                  (call.scalar(1).isIntegral(false) && call.scalar(2).isIntegral(false) &&
                   call.tensor(0).scalar_type() != at::kBool &&
                   call.tensor(0).scalar_type() != at::kByte),
              {"dtype"});
    map_bounded(call);
}

void map_softshrink(Call &call) {
    accept_if(!call.scalar(1).isComplex() && call.scalar(1).toDouble() >= 0 &&
              std::isfinite(call.scalar(1).toDouble()));
    map_floating(call);
}

void map_elu_backward(Call &call) {
    require_floats_alike(call);
    bool has_output = call.flag(4);
    accept_if(!has_output || call.scalar(1).toDouble() >= 0);
    MapInputs(call).add(0).add(5).add(1).add(2).add(3).run(has_output ? CAIRN_ELU_OUTPUT_BACKWARD
                                                                      : CAIRN_ELU_BACKWARD);
}

void map_logit(Call &call) {
    size_t last = call.inputs() - 1;
    MapInputs inputs(call);
    for (size_t i = 0; i < last; i++)
        inputs.add(i);
    inputs.add(cairn_real_value(call.has(last) ? call.real(last) : -1)).run(function_of(call));
}

// The second result is exp(-|x|), which the CPU's backward kernel needs if that is a host call.
void map_log_sigmoid(Call &call) {
    require_floats_alike(call);
    const at::Tensor &x = call.tensor(0);
    cairn_tensor out = call.output(0, x.sizes(), x.scalar_type());
    cairn_tensor kept = call.output(1, x.sizes(), x.scalar_type());
    MapInputs(call).add(0).add(cairn_real_value(-1)).run_into(CAIRN_COPYSIGN, kept);
    MapInputs(call).add(kept).run_into(CAIRN_EXP, kept);
    MapInputs(call).add(0).run_into(CAIRN_LOG_SIGMOID, out);
}

void map_log_sigmoid_backward(Call &call) {
    require_floats_alike(call);
    MapInputs(call).add(0).add(1).run(CAIRN_LOG_SIGMOID_BACKWARD);
}

void map_prelu_backward(Call &call) {
    require_floats_alike(call);
    accept_if(call.tensor(0).sizes() == call.tensor(1).sizes());
    const at::Tensor &x = call.tensor(1);
    MapInputs(call).add(0).add(1).add(2).run_into(CAIRN_LEAKY_RELU_BACKWARD,
                                                  call.output_like(0, x, x.scalar_type()));
    MapInputs(call).add(0).add(1).run_into(CAIRN_PRELU_SLOPE_BACKWARD,
                                           call.output_like(1, x, x.scalar_type()));
}

// Outside training, the slope is the middle of its range.
void map_rrelu(Call &call) {
    accept_if(!call.flag(4));
    require_floats_alike(call);
    double slope = (call.scalar(2).toDouble() + call.scalar(3).toDouble()) / 2;
    cairn_tensor out = call.output(0, call.tensor(0).sizes(), call.tensor(0).scalar_type());
    MapInputs(call).add(0).add(cairn_real_value(slope)).run_into(CAIRN_LEAKY_RELU, out);
}

// The values, and then their gates.
std::array<cairn_tensor, 2> halves_of(const cairn_tensor &whole, int64_t dim) {
    int axis = axis_of(dim, whole);
    int64_t half = whole.shape[axis] / 2;
    accept_if(whole.shape[axis] % 2 == 0);
    std::array<cairn_tensor, 2> halves;
    for (int i : {0, 1})
        launched(cairn_tensor_slice(&whole, axis, i * half, half, &halves.at(i)));
    return halves;
}

void map_glu(Call &call) {
    require_floats_alike(call);
    auto [values, gates] = halves_of(call.view(0), call.integer(1));
    MapInputs(call).add(values).add(gates).run(CAIRN_GLU);
}

void map_glu_backward(Call &call) {
    require_floats_alike(call);
    const at::Tensor &x = call.tensor(1);
    auto [values, gates] = halves_of(call.view(1), call.integer(2));
    accept_if(call.tensor(0).sizes() == sizes_of(values));
    for (size_t i : {0, 1})
        accept_if(!call.given_output(0) || !call.given_output(0)->is_alias_of(call.tensor(i)));
    auto grads = halves_of(call.output(0, x.sizes(), x.scalar_type()), call.integer(2));
    MapInputs(call).add(0).add(values).add(gates).run_into(CAIRN_GLU_GATE_BACKWARD, grads[1]);
    MapInputs(call).add(0).add(gates).run_into(CAIRN_GLU, grads[0]);
}

std::string gradient(const std::string &name) {
    return name + " " + name + ".grad_input ";
}

} // namespace

NativeOps activation_ops() {
    return {
        {with_variants("sigmoid"), map_plain, CAIRN_SIGMOID},
        {"relu relu_", map_plain, CAIRN_RELU},
        {with_variants("silu"), map_strict, CAIRN_SILU},
        {with_variants("gelu") + gradient("gelu_backward"), map_gelu},
        {with_variants("leaky_relu"), map_strict, CAIRN_LEAKY_RELU},
        {gradient("tanh_backward"), map_plain, CAIRN_TANH_BACKWARD},
        {gradient("sigmoid_backward"), map_plain, CAIRN_SIGMOID_BACKWARD},
        {gradient("silu_backward"), map_plain, CAIRN_SILU_BACKWARD},
        {gradient("threshold_backward"), map_plain, CAIRN_THRESHOLD_BACKWARD},
        {gradient("leaky_relu_backward"), map_leaky_relu_backward},
        {"native_dropout_backward", map_plain, CAIRN_DROPOUT_BACKWARD},
        {with_variants("hardsigmoid"), map_strict, CAIRN_HARDSIGMOID},
        {with_variants("hardswish"), map_strict, CAIRN_HARDSWISH},
        {with_variants("mish"), map_strict, CAIRN_MISH},
        {with_variants("elu"), map_floating, CAIRN_ELU},
        {with_variants("threshold"), map_bounded, CAIRN_THRESHOLD},
        {with_variants("hardtanh"), map_hardtanh, CAIRN_CLAMP},
        {"softplus softplus.out", map_floating, CAIRN_SOFTPLUS},
        {"hardshrink hardshrink.out", map_floating, CAIRN_HARDSHRINK},
        {"softshrink softshrink.out", map_softshrink, CAIRN_SOFTSHRINK},
        {with_variants("logit"), map_logit, CAIRN_LOGIT},
        {"log_sigmoid_forward log_sigmoid_forward.output", map_log_sigmoid},
        {"_prelu_kernel", map_strict, CAIRN_LEAKY_RELU},
        {with_variants("rrelu_with_noise"), map_rrelu},
        {"glu glu.out", map_glu},
        {gradient("hardsigmoid_backward"), map_plain, CAIRN_HARDSIGMOID_BACKWARD},
        {"hardswish_backward", map_plain, CAIRN_HARDSWISH_BACKWARD},
        {"mish_backward", map_plain, CAIRN_MISH_BACKWARD},
        {gradient("elu_backward"), map_elu_backward},
        {gradient("hardtanh_backward"), map_floating, CAIRN_HARDTANH_BACKWARD},
        {gradient("softplus_backward"), map_floating, CAIRN_SOFTPLUS_BACKWARD},
        {gradient("hardshrink_backward") + gradient("softshrink_backward"), map_floating,
         CAIRN_SHRINK_BACKWARD},
        {gradient("logit_backward"), map_logit, CAIRN_LOGIT_BACKWARD},
        {gradient("log_sigmoid_backward"), map_log_sigmoid_backward},
        {"_prelu_kernel_backward", map_prelu_backward},
        {gradient("glu_backward"), map_glu_backward},
    };
}

} // namespace npu
