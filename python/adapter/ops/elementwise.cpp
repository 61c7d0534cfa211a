// Elementwise ops, through cairn_map.
#include "device/storage.h"
#include "ops/map.h"
#include "ops/tables.h"

#include <ATen/Dispatch.h>

#include <cmath>

namespace npu {
namespace {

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

void map_sign_bit(Call &call) {
    accept_if(!call.given_output(0) || call.given_output(0)->scalar_type() == at::kBool);
    map_plain(call);
}

// `option` is the infinity's sign.
void map_is_infinity(Call &call) {
    accept_if(!call.given_output(0) || call.given_output(0)->scalar_type() == at::kBool);
    MapInputs(call).add(0).add(cairn_real_value(call.option<int>() * HUGE_VAL)).run(CAIRN_EQ);
}

void map_round_to_decimals(Call &call) {
    require_floats_alike(call);
    MapInputs(call).add(0).add(cairn_integer_value(call.integer(1))).run(CAIRN_ROUND_DECIMALS);
}

void map_nan_to_num(Call &call) {
    if (c10::isIntegralType(call.tensor(0).scalar_type(), true)) {
        cairn_tensor input = call.view(0);
        cairn_tensor out = call.output(0, sizes_of(input), to_torch(input.dtype));
        launched(cairn_copy(call.stream(), &out, &input));
        return;
    }
    require_floats_alike(call);
    double largest = AT_DISPATCH_FLOATING_TYPES_AND2(
        at::kHalf, at::kBFloat16, call.tensor(0).scalar_type(), "nan_to_num",
        [] { return static_cast<double>(std::numeric_limits<scalar_t>::max()); });
    const std::array defaults = {0.0, largest, -largest};
    MapInputs inputs(call);
    inputs.add(0);
    for (size_t i = 1; i <= defaults.size(); i++)
        inputs.add(cairn_real_value(call.has(i) ? call.real(i) : defaults.at(i - 1)));
    inputs.run(CAIRN_NAN_TO_NUM);
}

// The operators give a number the tensor's dtype, where the functions promote the two.
void map_shift_operator(Call &call) {
    accept_if(call[1].isTensor() || call.tensor(0).scalar_type() != at::kBool);
    map_plain(call);
}

std::string shift_operators(const std::string &name) {
    auto overloads = [](const std::string &op) { return op + "__.Scalar " + op + "__.Tensor "; };
    return overloads("__" + name) + overloads("__i" + name);
}

std::string comparison(const std::string &name) {
    return with_variants(name, "Tensor", "Tensor_out") +
           with_variants(name, "Scalar", "Scalar_out");
}

} // namespace

// NOLINTNEXTLINE(readability-function-size): it is one table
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
        {with_variants("tan"), map_plain, CAIRN_TAN},
        {with_variants("asin"), map_plain, CAIRN_ASIN},
        {with_variants("acos"), map_plain, CAIRN_ACOS},
        {with_variants("atan"), map_plain, CAIRN_ATAN},
        {with_variants("sinh"), map_plain, CAIRN_SINH},
        {with_variants("cosh"), map_plain, CAIRN_COSH},
        {with_variants("asinh"), map_plain, CAIRN_ASINH},
        {with_variants("acosh"), map_plain, CAIRN_ACOSH},
        {with_variants("atanh"), map_plain, CAIRN_ATANH},
        {with_variants("sinc"), map_plain, CAIRN_SINC},
        {with_variants("exp2"), map_plain, CAIRN_EXP2},
        {with_variants("log2"), map_plain, CAIRN_LOG2},
        {with_variants("log10"), map_plain, CAIRN_LOG10},
        {with_variants("erfc"), map_plain, CAIRN_ERFC},
        {with_variants("erfinv"), map_plain, CAIRN_ERFINV},
        {with_variants("lgamma"), map_plain, CAIRN_LGAMMA},
        {with_variants("digamma"), map_plain, CAIRN_DIGAMMA},
        {with_variants("atan2"), map_plain, CAIRN_ATAN2},
        {with_variants("hypot"), map_plain, CAIRN_HYPOT},
        {with_variants("nextafter"), map_plain, CAIRN_NEXTAFTER},
        {with_variants("frac"), map_strict, CAIRN_FRAC},
        {with_variants("heaviside"), map_strict, CAIRN_HEAVISIDE},
        {"special_entr special_entr.out", map_plain, CAIRN_ENTR},
        {with_variants("xlogy", "Tensor", "OutTensor"), map_plain, CAIRN_XLOGY},
        {"special_xlog1py special_xlog1py.out", map_plain, CAIRN_XLOG1PY},
        {"logaddexp logaddexp.out", map_plain, CAIRN_LOGADDEXP},
        {"logaddexp2 logaddexp2.out", map_plain, CAIRN_LOGADDEXP2},
        {with_variants("copysign", "Tensor"), map_plain, CAIRN_COPYSIGN},
        {with_variants("fmod", "Tensor", "Tensor_out"), map_plain, CAIRN_FMOD},
        {"fmax fmax.out", map_plain, CAIRN_FMAX},
        {"fmin fmin.out", map_plain, CAIRN_FMIN},
        {with_variants("round", "decimals", "decimals_out"), map_round_to_decimals},
        {"nan_to_num.out", map_nan_to_num},
        {with_variants("bitwise_left_shift", "Tensor", "Tensor_out"), map_plain, CAIRN_LEFT_SHIFT},
        {with_variants("bitwise_right_shift", "Tensor", "Tensor_out"), map_plain,
         CAIRN_RIGHT_SHIFT},
        {shift_operators("lshift"), map_shift_operator, CAIRN_LEFT_SHIFT},
        {shift_operators("rshift"), map_shift_operator, CAIRN_RIGHT_SHIFT},
        {"signbit signbit.out", map_sign_bit, CAIRN_SIGNBIT},
        {"isposinf isposinf.out", map_is_infinity, 1},
        {"isneginf isneginf.out", map_is_infinity, -1},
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
        {with_variants("remainder", "Tensor", "Tensor_out") + "remainder.Scalar_Tensor", map_plain,
         CAIRN_REMAINDER},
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
    };
}

} // namespace npu
