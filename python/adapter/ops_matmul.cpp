// Matrix products.
#include "call.h"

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

// Overloads with five inputs are (bias, a, b, beta, alpha), and the others (a, b).
struct Factors {
    explicit Factors(const Call &call)
        : biased(call.inputs() == 5), a(call.view(biased)), b(call.view(biased + 1)) {
        if (biased) {
            accept_if(!call.scalar(3).isComplex() && !call.scalar(4).isComplex());
            bias = call.view(0);
            beta = call.scalar(3).toDouble();
            alpha = call.scalar(4).toDouble();
            // With alpha 0, BLAS does not read the factors, and so ignores their NaNs.
            accept_if(bias.dtype == a.dtype && alpha != 0);
        }
    }

    void multiply(const Call &call, const cairn_tensor &out) const {
        launched(cairn_matmul(call.stream(), &out, &a, &b, biased ? &bias : nullptr, alpha, beta));
    }

    bool biased;
    cairn_tensor a, b, bias = {};
    double alpha = 1, beta = 0;
};

// `option` is the rank of both factors.
void multiply_matrices(Call &call) {
    Factors factors(call);
    int rank = call.option<int>();
    accept_if(factors.a.rank == rank && factors.b.rank == rank &&
              (rank == 2 || factors.a.shape[0] == factors.b.shape[0]));
    at::DimVector sizes(sizes_of(factors.a));
    sizes.back() = factors.b.shape[rank - 1];
    factors.multiply(call, call.output(0, sizes, to_torch(factors.a.dtype)));
}

// `option` is the rank of the first factor.
void multiply_by_vector(Call &call) {
    Factors factors(call);
    accept_if(factors.a.rank == call.option<int>() && factors.b.rank == 1);
    cairn_tensor out =
        call.output(0, sizes_of(factors.a).slice(0, factors.a.rank - 1), to_torch(factors.a.dtype));
    if (factors.a.rank == 1)
        factors.a = as_matrix(factors.a, false);
    factors.b = as_matrix(factors.b, true);
    factors.bias = as_matrix(factors.bias, true);
    factors.multiply(call, as_matrix(out, true));
}

} // namespace

NativeOps matmul_ops() {
    return {
        {"mm mm.out " + family("addmm"), multiply_matrices, 2},
        {"bmm bmm.out " + family("baddbmm"), multiply_matrices, 3},
        {"mv " + family("addmv"), multiply_by_vector, 2},
        {"dot", multiply_by_vector, 1},
    };
}

} // namespace npu
