#include "distributed/reduction.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

namespace npu {
namespace {

at::Tensor real_parts(const at::Tensor &tensor) {
    return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

bool is_defined_for(c10d::ReduceOp::RedOpType op, at::ScalarType type) {
    bool is_float = c10::isFloatingType(type) && type != at::kFloat4_e2m1fn_x2;
    bool is_integer = c10::isIntegralType(type, true) && type != at::kUInt64;
    switch (op) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::AVG:
        return is_float || c10::isComplexType(type) ||
               (is_integer && (op == c10d::ReduceOp::SUM || type != at::kBool));
    case c10d::ReduceOp::PREMUL_SUM:
        return is_float || c10::isComplexType(type);
    case c10d::ReduceOp::PRODUCT:
    case c10d::ReduceOp::MIN:
    case c10d::ReduceOp::MAX:
        return is_float || is_integer;
    case c10d::ReduceOp::BAND:
    case c10d::ReduceOp::BOR:
    case c10d::ReduceOp::BXOR:
        return is_integer;
    default:
        return false;
    }
}

} // namespace

GlooReduction::GlooReduction(const c10d::ReduceOp &op, int ranks,
                             const std::vector<at::Tensor> &outputs)
    : ranks_(ranks), is_average_(op.op_ == c10d::ReduceOp::AVG) {
    for (const at::Tensor &output : outputs)
        TORCH_CHECK_TYPE(is_defined_for(op.op_, output.scalar_type()),
                         "This ReduceOp is not defined for tensors of ", output.scalar_type());
    if (op.op_ != c10d::ReduceOp::PREMUL_SUM)
        return;
    const auto *given = dynamic_cast<const c10d::NCCLPreMulSumSupplement *>(op.supplement_.get());
    TORCH_CHECK_VALUE(given, "PREMUL_SUM needs a factor");
    factor_ = given->tensor_factor.defined() ? given->tensor_factor.item() : given->double_factor;
}

// An average must not overflow where only the sum would.
at::ScalarType GlooReduction::working_type(at::ScalarType type) const {
    if (c10::isFloat8Type(type) || (is_average_ && type == at::kHalf))
        return at::kFloat;
    if (type == at::kBool || type == at::kShort || type == at::kUInt16 ||
        (is_average_ && (type == at::kChar || type == at::kByte)))
        return at::kInt;
    return type == at::kUInt32 || (is_average_ && type == at::kInt) ? at::kLong : type;
}

at::Tensor GlooReduction::term(const at::Tensor &input) const {
    at::Tensor real = real_parts(input);
    at::Tensor own = real.to(working_type(real.scalar_type())).contiguous();
    return factor_ ? own.mul(*factor_) : own;
}

at::Tensor GlooReduction::buffer_for(const at::Tensor &output) const {
    at::Tensor real = real_parts(output);
    at::ScalarType type = working_type(real.scalar_type());
    return type == real.scalar_type() ? real : at::empty(real.sizes(), real.options().dtype(type));
}

void GlooReduction::store(const at::Tensor &output, const at::Tensor &total) const {
    if (is_average_)
        total.is_floating_point() ? total.div_(ranks_) : total.div_(ranks_, "trunc");
    real_parts(output).copy_(total);
}

} // namespace npu
