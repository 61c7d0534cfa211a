// Matrix multiplication.
#include "device/storage.h"
#include "ops/call.h"
#include "ops/mixed_matmul.h"
#include "ops/tables.h"

namespace npu {
namespace {

// A vector as a matrix with one row or one column.
cairn_tensor as_matrix(cairn_tensor view, bool column) {
    int64_t length = view.rank == 0 ? 1 : view.shape[0];
    int64_t stride = view.rank == 0 ? 0 : view.strides[0];
    accept_if(view.rank <= 1);
    view.rank = 2;
    view.shape[!column] = length;
    view.strides[!column] = stride;
    view.shape[column] = 1;
    view.strides[column] = 0;
    return view;
}

// The inputs are (bias, a, b, beta, alpha) or (a, b). Some overloads have out_dtype after `b`.
struct MatmulOperands {
    explicit MatmulOperands(const Call &call)
        : biased(call.inputs() >= 5), a(call.view(biased)), b(call.view(biased + 1)),
          type(to_torch(a.dtype)) {
        bool typed = call.inputs() == 3 || call.inputs() == 6;
        if (typed)
            type = call[biased + 2].toScalarType();
        if (biased) {
            accept_if(!call.scalar(typed + 3).isComplex() && !call.scalar(typed + 4).isComplex());
            beta = call.scalar(typed + 3).toDouble();
            alpha = call.scalar(typed + 4).toDouble();
            bias = call.view(0);
            if (bias.dtype == a.dtype && to_torch(a.dtype) != type) {
                converted_bias = call.tensor(0).to(type);
                bias = view_of(converted_bias);
            }
            // With alpha 0, BLAS does not read the operands, and so ignores their NaNs.
            accept_if(to_torch(bias.dtype) == type && alpha != 0);
        }
    }

    void multiply(const Call &call, const cairn_tensor &out) const {
        launched(cairn_matmul(call.stream(), &out, &a, &b, biased ? &bias : nullptr, alpha, beta));
    }

    bool biased;
    cairn_tensor a, b, bias = {};
    at::ScalarType type; // of the result
    at::Tensor converted_bias;
    double alpha = 1, beta = 0;
};

// `option` is the rank of both operands.
void multiply_matrices(Call &call) {
    MatmulOperands operands(call);
    int rank = call.option<int>();
    accept_if(operands.a.rank == rank && operands.b.rank == rank &&
              (rank == 2 || operands.a.shape[0] == operands.b.shape[0]));
    at::DimVector sizes(sizes_of(operands.a));
    sizes.back() = operands.b.shape[rank - 1];
    operands.multiply(call, call.output(0, sizes, operands.type));
}

// The overloads with out_dtype. The CPU has none, so what Cairn declines goes to the plain one.
void multiply_to_type(Call &call) {
    MatmulToType matmul(call.arguments());
    const at::Tensor *given = call.given_output(0);
    TORCH_CHECK(!given || given->scalar_type() == matmul.type(), "out_dtype is ", matmul.type(),
                ", but the out= tensor is ", given->scalar_type());
    try {
        multiply_matrices(call);
    } catch (const Declined &) {
        call.set_output(0, matmul.of_converted_operands(call.option<int>()));
    }
}

// The CPU's kernel refuses an out= tensor of another shape, where other ops resize it.
void multiply_int8(Call &call) {
    cairn_tensor a = call.view(0);
    cairn_tensor b = call.view(1);
    accept_if(a.rank == 2 && b.rank == 2 && a.dtype == CAIRN_INT8 && b.dtype == CAIRN_INT8);
    at::DimVector sizes = {a.shape[0], b.shape[1]};
    const at::Tensor *given = call.given_output(0);
    accept_if(!given || given->sizes().equals(sizes));
    cairn_tensor out = call.output(0, sizes, at::kInt);
    launched(cairn_matmul(call.stream(), &out, &a, &b, nullptr, 1, 0));
}

// `option` is the rank of the first operand.
void multiply_by_vector(Call &call) {
    MatmulOperands operands(call);
    accept_if(operands.a.rank == call.option<int>() && operands.b.rank == 1);
    cairn_tensor out = call.output(0, sizes_of(operands.a).slice(0, operands.a.rank - 1),
                                   to_torch(operands.a.dtype));
    if (operands.a.rank == 1)
        operands.a = as_matrix(operands.a, false);
    operands.b = as_matrix(operands.b, true);
    operands.bias = as_matrix(operands.bias, true);
    operands.multiply(call, as_matrix(out, true));
}

cairn_tensor transposed(cairn_tensor view) {
    std::swap(view.shape[view.rank - 2], view.shape[view.rank - 1]);
    std::swap(view.strides[view.rank - 2], view.strides[view.rank - 1]);
    return view;
}

void multiply_row_groups(const Call &call, const cairn_tensor &out, const cairn_tensor &rows,
                         const cairn_tensor &stack, const cairn_tensor &ends) {
    accept_if(stack.shape[0] == ends.shape[0]);
    cairn_tensor matrix = {stack.buffer,
                           stack.offset,
                           stack.dtype,
                           2,
                           {stack.shape[1], stack.shape[2]},
                           {stack.strides[1], stack.strides[2]}};
    std::vector<cairn_tensor> matrices;
    for (int64_t group = 0; group < stack.shape[0]; group++, matrix.offset += stack.strides[0])
        matrices.push_back(matrix);
    launched(cairn_grouped_matmul(call.stream(), &out, &rows, matrices.data(), nullptr, &ends));
}

// An operand with three axes has a matrix for each group. One with two is split at the groups'
// ends: along K if both are, and otherwise along its other axis.
void multiply_groups(Call &call) {
    GroupedMatmul matmul(call.arguments());
    if (matmul.has_bias())
        return call.set_result(0, matmul.in_float32());
    cairn_tensor a = call.view(0);
    cairn_tensor b = call.view(1);
    int64_t rows = a.shape[a.rank - 2];
    int64_t columns = b.shape[b.rank - 1];
    if (a.rank == 3 && b.rank == 3) {
        accept_if(a.shape[0] == b.shape[0]);
        cairn_tensor out = call.output(0, {a.shape[0], rows, columns}, matmul.type());
        return launched(cairn_matmul(call.stream(), &out, &a, &b, nullptr, 1, 0));
    }
    cairn_tensor ends = call.view(2);
    if (a.rank == 2 && b.rank == 2) {
        a.shape[1] = b.shape[0] = std::min(a.shape[1], b.shape[0]);
        cairn_tensor out = call.output(0, {ends.shape[0], rows, columns}, matmul.type());
        return launched(cairn_grouped_matmul_by_depth(call.stream(), &out, &a, &b, &ends));
    }
    cairn_tensor out = call.output(0, {rows, columns}, matmul.type());
    if (a.rank == 2)
        multiply_row_groups(call, out, a, b, ends);
    else
        multiply_row_groups(call, transposed(out), transposed(b), transposed(a), ends);
}

} // namespace

NativeOps matmul_ops() {
    return {
        {"mm mm.out " + with_variants("addmm"), multiply_matrices, 2},
        {"bmm bmm.out " + with_variants("baddbmm"), multiply_matrices, 3},
        {"mm.dtype mm.dtype_out addmm.dtype addmm.dtype_out", multiply_to_type, 2},
        {"bmm.dtype bmm.dtype_out baddbmm.dtype baddbmm.dtype_out", multiply_to_type, 3},
        {"_int_mm _int_mm.out", multiply_int8},
        {"_grouped_mm", multiply_groups},
        {"mv " + with_variants("addmv"), multiply_by_vector, 2},
        {"dot", multiply_by_vector, 1},
    };
}

} // namespace npu
