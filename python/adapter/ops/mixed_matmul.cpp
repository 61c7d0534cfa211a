#include "ops/mixed_matmul.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_grouped_mm.h>

#include <algorithm>

namespace npu {
namespace {

void check_result_type(const at::Tensor &a, const at::Tensor &b, at::ScalarType type) {
    TORCH_CHECK(a.dtype() == b.dtype(), "The factors of a product must have the same dtype, not ",
                a.dtype(), " and ", b.dtype());
    bool has_16_bits = a.scalar_type() == at::kHalf || a.scalar_type() == at::kBFloat16;
    TORCH_CHECK(type == a.scalar_type() || (has_16_bits && type == at::kFloat),
                "out_dtype must be the same as input dtype, or float32 for 16-bit floats; got ",
                type, " for ", a.scalar_type());
}

at::Tensor tensor_or_undefined(const c10::IValue &value) {
    return value.isNone() ? at::Tensor() : value.toTensor();
}

bool needs_derivative(const c10::IValue &value) {
    return value.isTensor() && value.toTensor().defined() &&
           ((c10::GradMode::is_enabled() && value.toTensor().requires_grad()) ||
            value.toTensor()._fw_grad(0).defined());
}

c10::ArrayRef<c10::IValue> inputs_of(const c10::OperatorHandle &op,
                                     const torch::jit::Stack &stack) {
    return torch::jit::last(stack, op.schema().arguments().size());
}

void give_result(const c10::OperatorHandle &op, torch::jit::Stack &stack, at::Tensor result) {
    torch::jit::drop(stack, op.schema().arguments().size());
    stack.emplace_back(std::move(result));
}

// PyTorch has no derivative for out_dtype. And when it traces baddbmm, it takes out_dtype for beta.
template <int Rank>
void differentiate_to_type(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    c10::ArrayRef<c10::IValue> inputs = inputs_of(op, *stack);
    bool is_traced_baddbmm =
        Rank == 3 && inputs.size() > 3 && at::isTensorSubclassLike(inputs[1].toTensor());
    if (is_traced_baddbmm || std::ranges::any_of(inputs, needs_derivative))
        give_result(op, *stack, MatmulToType(inputs).of_converted_operands(Rank));
    else
        op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
}

// PyTorch's derivative knows of neither a bias nor out_dtype.
void differentiate_groups(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    c10::ArrayRef<c10::IValue> inputs = inputs_of(op, *stack);
    GroupedMatmul matmul(inputs);
    if (!matmul.is_plain() && std::ranges::any_of(inputs, needs_derivative))
        give_result(op, *stack, matmul.in_float32());
    else
        op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
}

} // namespace

MatmulToType::MatmulToType(c10::ArrayRef<c10::IValue> inputs)
    : inputs_(inputs), first_operand_(inputs.size() > 3) {
    const at::Tensor &a = inputs[first_operand_].toTensor();
    check_result_type(a, inputs[first_operand_ + 1].toTensor(), type());
    at::ScalarType bias_type = inputs[0].toTensor().scalar_type();
    TORCH_CHECK(bias_type == type() || bias_type == a.scalar_type(),
                "The bias must have the factors' dtype or out_dtype, not ", bias_type);
}

at::Tensor MatmulToType::of_converted_operands(int rank) const {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    auto converted = [this](size_t i) { return inputs_[i].toTensor().to(type()); };
    if (first_operand_ == 0)
        return rank == 2 ? converted(0).mm(converted(1)) : converted(0).bmm(converted(1));
    at::Scalar beta = inputs_[4].toScalar();
    at::Scalar alpha = inputs_[5].toScalar();
    return rank == 2 ? converted(0).addmm(converted(1), converted(2), beta, alpha)
                     : converted(0).baddbmm(converted(1), converted(2), beta, alpha);
}

GroupedMatmul::GroupedMatmul(c10::ArrayRef<c10::IValue> inputs)
    : a_(inputs[0].toTensor()), b_(inputs[1].toTensor()), bias_(tensor_or_undefined(inputs[3])),
      type_(inputs[4].toOptional<at::ScalarType>().value_or(a_.scalar_type())) {
    if (at::Tensor ends = tensor_or_undefined(inputs[2]); ends.defined())
        ends_ = ends;
    check_result_type(a_, b_, type_);
    TORCH_CHECK(type_ == at::kFloat || type_ == at::kBFloat16 || type_ == at::kHalf,
                "_grouped_mm takes float32, bfloat16 or float16, not ", type_);
    TORCH_CHECK((a_.dim() == 2 || a_.dim() == 3) && (b_.dim() == 2 || b_.dim() == 3),
                "_grouped_mm: each factor has to be 2 or 3d, not ", a_.dim(), " and ", b_.dim());
    TORCH_CHECK(ends_.has_value() == (a_.dim() == 2 || b_.dim() == 2),
                "_grouped_mm needs offs if a factor is 2d, and takes none otherwise");
    TORCH_CHECK(!ends_ || (ends_->dim() == 1 && ends_->scalar_type() == at::kInt),
                "_grouped_mm: offs has to be a vector of int32");
    TORCH_CHECK(!has_bias() || bias_.is_floating_point(),
                "_grouped_mm: the bias has to be floating, not ", bias_.scalar_type());
}

// Each group's bias is multiplied by ones, which spreads it over that group's rows or columns.
at::Tensor GroupedMatmul::bias_for(const at::Tensor &result) const {
    at::Tensor bias = bias_.to(at::kFloat);
    if (result.dim() == 3)
        return bias.expand_symint(result.sym_sizes());
    c10::SymInt groups = ends_->sym_size(0);
    c10::SymInt rows = result.sym_size(0);
    c10::SymInt columns = result.sym_size(1);
    if (a_.dim() == 3)
        return at::_grouped_mm(bias.expand_symint({groups, rows, 1}),
                               bias.new_ones_symint({1, columns}), ends_);
    if (bias.dim() == 2) // a row for each group
        bias = bias.unsqueeze(1);
    return at::_grouped_mm(bias.new_ones_symint({rows, 1}),
                           bias.expand_symint({groups, 1, columns}), ends_);
}

at::Tensor GroupedMatmul::in_float32() const {
    // Only autograd needs the factors converted, which reads the matrices of empty groups too.
    at::Tensor result = needs_derivative(a_) || needs_derivative(b_)
                            ? at::_grouped_mm(a_.to(at::kFloat), b_.to(at::kFloat), ends_)
                            : at::_grouped_mm(a_, b_, ends_, std::nullopt, at::kFloat);
    return (has_bias() ? result.add(bias_for(result)) : result).to(type_);
}

void register_matmul_gradients(torch::Library &autograd) {
    using torch::CppFunction;
    for (const char *name : {"mm.dtype", "addmm.dtype"})
        autograd.impl(name, CppFunction::makeFromBoxedFunction<&differentiate_to_type<2>>());
    for (const char *name : {"bmm.dtype", "baddbmm.dtype"})
        autograd.impl(name, CppFunction::makeFromBoxedFunction<&differentiate_to_type<3>>());
    autograd.impl("_grouped_mm", CppFunction::makeFromBoxedFunction<&differentiate_groups>());
}

} // namespace npu
