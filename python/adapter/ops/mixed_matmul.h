// Matmuls whose result may be float32 although their operands have 16 bits. Such operands convert
// to float32 exactly, so each of these also has a form in plain ops, which autograd can follow.
#pragma once

#include "adapter.h"

namespace npu {

// The inputs of mm, addmm, bmm or baddbmm with out_dtype. Raises if the dtypes do not fit.
class MatmulToType {
public:
    explicit MatmulToType(c10::ArrayRef<c10::IValue> inputs);

    at::ScalarType type() const { return inputs_[first_operand_ + 2].toScalarType(); }

    // `rank` is that of the operands.
    at::Tensor of_converted_operands(int rank) const;

private:
    c10::ArrayRef<c10::IValue> inputs_;
    size_t first_operand_;
};

// The inputs of _grouped_mm. Raises if their dtypes or ranks do not fit.
class GroupedMatmul {
public:
    explicit GroupedMatmul(c10::ArrayRef<c10::IValue> inputs);

    at::ScalarType type() const { return type_; }
    bool has_bias() const { return bias_.defined(); }
    bool is_plain() const { return !has_bias() && type_ == a_.scalar_type(); }

    // A matmul with a float32 result, plus the bias, rounded once.
    at::Tensor in_float32() const;

private:
    at::Tensor bias_for(const at::Tensor &result) const;

    at::Tensor a_, b_, bias_;
    std::optional<at::Tensor> ends_;
    at::ScalarType type_;
};

void register_matmul_gradients(torch::Library &autograd);

} // namespace npu
