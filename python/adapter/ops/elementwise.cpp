// Elementwise ops, through cairn_map.
#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/ops/_local_scalar_dense_native.h>

namespace npu {
namespace {

class MapInputs {
public:
    explicit MapInputs(Call &call) : call_(call) {}

    // A tensor or a Scalar argument.
    MapInputs &add(size_t i) {
        if (!call_[i].isTensor())
            return add(value_of(call_.scalar(i)));
        const at::Tensor &tensor = call_.tensor(i);
        if (tensor.defined() && tensor.is_cpu() && tensor.dim() == 0)
            return add_cpu_number(tensor);
        fill_view(tensor, views_.at(count_));
        has_float_ |= tensor.is_floating_point();
        return add(cairn_tensor_value(&views_[count_]));
    }

    MapInputs &add(cairn_value value) {
        values_.at(count_++) = value;
        return *this;
    }

    void run(cairn_function function) {
        cairn_tensor out;
        launched(cairn_map_describe(function, values_.data(), count_, &out));
        // Cairn knows nothing of the default dtype, nor of numbers that promote as tensors do.
        accept_if(has_float_ || out.dtype != CAIRN_FLOAT32 ||
                  c10::get_default_dtype_as_scalartype() == at::kFloat);
        for (int i = 0; typed_number_ && out.rank == 0 && i < count_; i++)
            accept_if(!values_[i].tensor || values_[i].tensor->dtype == *typed_number_ ||
                      values_[i].tensor->dtype == CAIRN_BOOL);
        const at::Tensor *given = call_.given_output(0);
        if (given && given->sizes() == sizes_of(out))
            out = call_.use_given_output(0);
        else
            out = call_.output(0, sizes_of(out), to_torch(out.dtype),
                               {out.strides, static_cast<size_t>(out.rank)});
        launched(cairn_map(call_.stream(), function, &out, values_.data(), count_));
    }

private:
    MapInputs &add_cpu_number(const at::Tensor &tensor) {
        std::optional<cairn_dtype> dtype = to_cairn(tensor.scalar_type());
        accept_if(dtype.has_value() && !tensor._is_zerotensor());
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && *dtype == CAIRN_FLOAT64)
            return add(value_of(*tensor.const_data_ptr<double>()));
        cairn_value value = value_of(at::native::_local_scalar_dense_cpu(tensor));
        value.dtype = *dtype;
        if (!tensor.unsafeGetTensorImpl()->is_wrapped_number())
            typed_number_ = *dtype;
        return add(value);
    }

    Call &call_;
    std::array<cairn_tensor, 4> views_;
    std::array<cairn_value, 4> values_;
    int count_ = 0;
    bool has_float_ = false;
    std::optional<cairn_dtype> typed_number_;
};

cairn_function function_of(const Call &call) {
    return call.option<cairn_function>();
}

// The op's arguments are the function's inputs, in order.
void map_plain(Call &call) {
    MapInputs inputs(call);
    for (size_t i = 0; i < call.inputs(); i++)
        inputs.add(i);
    inputs.run(function_of(call));
}

// For ops that PyTorch gives no type promotion, even to their outputs.
void map_strict(Call &call) {
    const at::Tensor *given = call.given_output(0);
    at::ScalarType type = call.tensor(0).scalar_type();
    accept_if(!given || given->scalar_type() == type);
    for (size_t i = 1; i < call.inputs(); i++)
        accept_if(!call[i].isTensor() || call.tensor(i).scalar_type() == type);
    map_plain(call);
}

void map_scaled(Call &call, size_t first, size_t second, cairn_function plain) {
    at::Scalar alpha = call.scalar(2);
    // PyTorch refuses to subtract with a bool on either side.
    for (size_t i : {first, second})
        accept_if(plain == CAIRN_ADD || call.tensor(i).scalar_type() != at::kBool);
    MapInputs inputs(call);
    inputs.add(first).add(second);
    if (alpha.isIntegral(false) && alpha.equal(1))
        return inputs.run(plain);
    accept_if(!alpha.isBoolean());
    inputs.add(2).run(plain == CAIRN_ADD ? CAIRN_ADD_SCALED : CAIRN_SUB_SCALED);
}

void map_add(Call &call) {
    map_scaled(call, 0, 1, function_of(call));
}
void map_rsub(Call &call) {
    map_scaled(call, 1, 0, CAIRN_SUB);
}

void map_divide(Call &call) {
    std::string_view mode = call.has(2) ? call[2].toStringView() : "";
    accept_if(!call.has(2) || mode == "trunc" || mode == "floor");
    // The CPU rounds a 16-bit quotient before it truncates, which can change the whole number.
    for (size_t i : {0, 1})
        accept_if(!call.has(2) || !c10::isReducedFloatingType(call.tensor(i).scalar_type()));
    cairn_function rounded = mode == "trunc" ? CAIRN_DIV_TRUNC : CAIRN_DIV_FLOOR;
    MapInputs(call).add(0).add(1).run(call.has(2) ? rounded : CAIRN_DIV);
}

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

// `option` is the function for a lone bound in argument 1.
void map_clamp(Call &call) {
    accept_if(call.has(1) || call.has(2));
    accept_if(call.tensor(0).scalar_type() != at::kBool);
    const at::Tensor *given = call.given_output(0);
    accept_if(!given || given->scalar_type() == call.tensor(0).scalar_type());
    MapInputs inputs(call);
    inputs.add(0);
    for (size_t i : {1, 2}) {
        if (call.has(i) && !call[i].isTensor() && call.tensor(0).is_floating_point())
            inputs.add(value_within(call.scalar(i), call.tensor(0).scalar_type()));
        else if (call.has(i))
            inputs.add(i);
    }
    cairn_function lone = call.has(1) ? function_of(call) : CAIRN_MINIMUM;
    inputs.run(call.has(1) && call.has(2) ? CAIRN_CLAMP : lone);
}

void map_masked_fill(Call &call) {
    const at::Tensor &self = call.tensor(0);
    accept_if(call.tensor(1).is_privateuseone());
    MapInputs inputs(call);
    inputs.add(1);
    if (call[2].isTensor()) {
        accept_if(call.tensor(2).dim() == 0 && call.tensor(2).scalar_type() == self.scalar_type());
        inputs.add(2);
    } else {
        at::Scalar given = call.scalar(2);
        value_within(given, self.scalar_type());
        if (self.scalar_type() == at::kBool)
            given = given.toBool();
        else if (!self.is_floating_point())
            given = given.toLong();
        inputs.add(value_of(given));
    }
    inputs.add(0).run(CAIRN_WHERE);
}

void map_where(Call &call) {
    accept_if(!call.given_output(0) || (call.tensor(1).dtype() == call.tensor(2).dtype() &&
                                        call.tensor(1).dtype() == call.given_output(0)->dtype()));
    map_plain(call);
}

std::string comparison(const std::string &name) {
    return with_variants(name, "Tensor", "Tensor_out") +
           with_variants(name, "Scalar", "Scalar_out");
}

std::string gradient(const std::string &name) {
    return name + " " + name + ".grad_input";
}

} // namespace

NativeOps elementwise_ops() {
    return {
        {"abs.out", map_strict, CAIRN_ABS},
        {with_variants("neg"), map_strict, CAIRN_NEG},
        {with_variants("sign"), map_strict, CAIRN_SIGN},
        {with_variants("sgn"), map_strict, CAIRN_SIGN},
        {with_variants("floor"), map_strict, CAIRN_FLOOR},
        {with_variants("ceil"), map_strict, CAIRN_CEIL},
        {with_variants("round"), map_strict, CAIRN_ROUND},
        {with_variants("trunc"), map_strict, CAIRN_TRUNC},
        {with_variants("reciprocal"), map_plain, CAIRN_RECIPROCAL},
        {with_variants("sqrt"), map_plain, CAIRN_SQRT},
        {with_variants("rsqrt"), map_plain, CAIRN_RSQRT},
        {with_variants("exp"), map_plain, CAIRN_EXP},
        {with_variants("expm1"), map_plain, CAIRN_EXPM1},
        {with_variants("log"), map_plain, CAIRN_LOG},
        {with_variants("log1p"), map_plain, CAIRN_LOG1P},
        {with_variants("sin"), map_plain, CAIRN_SIN},
        {with_variants("cos"), map_plain, CAIRN_COS},
        {with_variants("tanh"), map_plain, CAIRN_TANH},
        {with_variants("erf"), map_plain, CAIRN_ERF},
        {with_variants("sigmoid"), map_plain, CAIRN_SIGMOID},
        {"relu relu_", map_plain, CAIRN_RELU},
        {with_variants("silu"), map_strict, CAIRN_SILU},
        {with_variants("gelu") + gradient("gelu_backward"), map_gelu},
        {with_variants("leaky_relu"), map_strict, CAIRN_LEAKY_RELU},
        {"isnan", map_plain, CAIRN_ISNAN},
        {with_variants("logical_not"), map_plain, CAIRN_LOGICAL_NOT},
        {with_variants("bitwise_not"), map_strict, CAIRN_BITWISE_NOT},
        {with_variants("add", "Tensor"), map_add, CAIRN_ADD},
        {with_variants("sub", "Tensor"), map_add, CAIRN_SUB},
        {"rsub.Tensor", map_rsub},
        {with_variants("mul", "Tensor"), map_plain, CAIRN_MUL},
        {with_variants("div", "Tensor") + with_variants("div", "Tensor_mode", "out_mode"),
         map_divide},
        {"floor_divide floor_divide_.Tensor floor_divide.out", map_plain, CAIRN_DIV_FLOOR},
        {with_variants("remainder", "Tensor", "Tensor_out"), map_plain, CAIRN_REMAINDER},
        {"pow.Tensor_Tensor pow.Tensor_Tensor_out pow_.Tensor pow.Tensor_Scalar "
         "pow.Tensor_Scalar_out pow_.Scalar pow.Scalar",
         map_plain, CAIRN_POW},
        {"maximum maximum.out", map_plain, CAIRN_MAXIMUM},
        {"minimum minimum.out", map_plain, CAIRN_MINIMUM},
        {comparison("eq"), map_plain, CAIRN_EQ},
        {comparison("ne"), map_plain, CAIRN_NE},
        {comparison("lt"), map_plain, CAIRN_LT},
        {comparison("le"), map_plain, CAIRN_LE},
        {comparison("gt"), map_plain, CAIRN_GT},
        {comparison("ge"), map_plain, CAIRN_GE},
        {with_variants("logical_and"), map_plain, CAIRN_LOGICAL_AND},
        {with_variants("logical_or"), map_plain, CAIRN_LOGICAL_OR},
        {with_variants("logical_xor"), map_plain, CAIRN_LOGICAL_XOR},
        {with_variants("bitwise_and", "Tensor", "Tensor_out"), map_plain, CAIRN_BITWISE_AND},
        {with_variants("bitwise_or", "Tensor", "Tensor_out"), map_plain, CAIRN_BITWISE_OR},
        {with_variants("bitwise_xor", "Tensor", "Tensor_out"), map_plain, CAIRN_BITWISE_XOR},
        {"where.self where.self_out", map_where, CAIRN_WHERE},
        {"masked_fill_.Scalar masked_fill_.Tensor", map_masked_fill},
        {with_variants("clamp") + with_variants("clamp", "Tensor", "Tensor_out") +
             with_variants("clamp_min") + with_variants("clamp_min", "Tensor", "Tensor_out"),
         map_clamp, CAIRN_MAXIMUM},
        {with_variants("clamp_max") + with_variants("clamp_max", "Tensor", "Tensor_out"), map_clamp,
         CAIRN_MINIMUM},
        {comparison("lerp"), map_strict, CAIRN_LERP},
        {with_variants("addcmul"), map_plain, CAIRN_ADDCMUL},
        {with_variants("addcdiv"), map_strict, CAIRN_ADDCDIV},
        {gradient("tanh_backward"), map_plain, CAIRN_TANH_BACKWARD},
        {gradient("sigmoid_backward"), map_plain, CAIRN_SIGMOID_BACKWARD},
        {gradient("silu_backward"), map_plain, CAIRN_SILU_BACKWARD},
        {gradient("threshold_backward"), map_plain, CAIRN_THRESHOLD_BACKWARD},
        {gradient("leaky_relu_backward"), map_leaky_relu_backward},
        {"native_dropout_backward", map_plain, CAIRN_DROPOUT_BACKWARD},
    };
}

} // namespace npu
