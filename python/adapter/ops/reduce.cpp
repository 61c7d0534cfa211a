// Reductions, scans and sorts.
#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <cmath>

namespace npu {
namespace {

// The input, and which of its axes are reduced.
class Reduction {
public:
    // Argument `dims` may be absent, None, a dimension or a list; `keep` may be absent.
    Reduction(Call &call, size_t dims, size_t keep)
        : call_(call), input_(call.view(0)), keep_(call.has(keep) && call.flag(keep)) {
        at::DimVector given;
        if (call.has(dims) && call[dims].isInt())
            given.push_back(call.integer(dims));
        else if (call.has(dims))
            given = call[dims].toDimVector();
        reduced_ = given.empty() ? UINT32_MAX : 0;
        for (int64_t dim : given) {
            int axis = input_.rank == 0 && (dim == 0 || dim == -1) ? 0 : axis_of(dim, input_);
            accept_if(!goes(axis));
            reduced_ |= 1U << axis;
        }
    }

    const cairn_tensor &input() const { return input_; }
    at::ScalarType type() const { return to_torch(input_.dtype); }

    // Result `k`, seen with the input's rank.
    cairn_tensor output(size_t k, at::ScalarType type) {
        at::DimVector sizes;
        for (int axis = 0; axis < input_.rank; axis++)
            if (!goes(axis) || keep_)
                sizes.push_back(goes(axis) ? 1 : input_.shape[axis]);
        cairn_tensor made = call_.output(k, sizes, type);
        cairn_tensor out = made;
        out.rank = input_.rank;
        for (int axis = 0, own = 0; axis < input_.rank; axis++) {
            bool kept = !goes(axis) || keep_;
            out.shape[axis] = kept ? made.shape[own] : 1;
            out.strides[axis] = kept ? made.strides[own++] : 0;
        }
        return out;
    }

    void run(cairn_reduction how, size_t k, at::ScalarType type) {
        cairn_tensor out = output(k, type);
        launched(cairn_reduce(call_.stream(), how, &out, &input_));
    }

private:
    bool goes(int axis) const { return reduced_ >> axis & 1; }

    Call &call_;
    cairn_tensor input_;
    bool keep_;
    uint32_t reduced_;
};

constexpr size_t kAbsent = SIZE_MAX;

cairn_reduction reduction_of(const Call &call) {
    return call.option<cairn_reduction>();
}

// The dtype= argument, which is always last. Without it, integers add up as int64.
at::ScalarType sum_type(const Call &call) {
    if (call.has(call.inputs() - 1))
        return call[call.inputs() - 1].toScalarType();
    return call.tensor(0).is_floating_point() ? call.tensor(0).scalar_type() : at::kLong;
}

void reduce_sum(Call &call) {
    bool along = call.inputs() > 2;
    Reduction(call, along ? 1 : kAbsent, 2).run(reduction_of(call), 0, sum_type(call));
}

void reduce_extreme(Call &call) {
    Reduction reduction(call, 1, 2);
    reduction.run(reduction_of(call), 0, reduction.type());
}

void reduce_position(Call &call) {
    accept_if(call.tensor(0).scalar_type() != at::kBool);
    Reduction(call, 1, 2).run(reduction_of(call), 0, at::kLong);
}

void reduce_extreme_and_position(Call &call) {
    Reduction reduction(call, 1, 2);
    reduction.run(reduction_of(call) == CAIRN_MAX ? CAIRN_ARGMAX : CAIRN_ARGMIN, 1, at::kLong);
    reduction.run(reduction_of(call), 0, reduction.type());
}

void reduce_truth(Call &call) {
    // Here alone, an empty list of dimensions means none of them.
    accept_if(!call.has(1) || call[1].isInt() || !call[1].toListRef().empty());
    Reduction reduction(call, 1, 2);
    reduction.run(reduction_of(call), 0, reduction.type() == at::kByte ? at::kByte : at::kBool);
}

// Orders that Cairn has no reduction for, in plain ops.
void reduce_other_norm(Call &call, double order, at::ScalarType type) {
    const at::Tensor &input = call.tensor(0);
    const at::Tensor *given = call.given_output(0);
    Reduction checked(call, 2, 3);
    accept_if(input.numel() > 1 && !std::isnan(order) && (!given || given->scalar_type() == type));
    at::DimVector dims = call.has(2) ? call[2].toDimVector() : at::DimVector();
    at::Tensor sizes = input.abs().to(c10::promoteTypes(type, at::kFloat));
    at::Tensor norm;
    if (order == -HUGE_VAL)
        norm = sizes.amin(dims, call.flag(3));
    else if (order == 0)
        norm = sizes.ne_(0).sum(dims, call.flag(3));
    else if (at::Tensor sums = sizes.pow(order).sum(dims, call.flag(3));
             sums.numel() < input.numel())
        norm = sums.pow_(1 / order);
    else // each norm is of one element, whose power may have overflowed
        norm = sizes.reshape(sums.sizes());
    call.set_output(0, norm.to(type).contiguous());
}

void reduce_norm(Call &call) {
    accept_if(call.tensor(0).is_floating_point() && !call.scalar(1).isComplex());
    double order = call.scalar(1).toDouble();
    at::ScalarType type = sum_type(call);
    accept_if(c10::promoteTypes(type, call.tensor(0).scalar_type()) == type);
    if (order != 1 && order != 2 && order != INFINITY)
        return reduce_other_norm(call, order, type);
    cairn_reduction finite = order == 1 ? CAIRN_NORM_1 : CAIRN_NORM_2;
    Reduction(call, 2, 3).run(order == INFINITY ? CAIRN_NORM_INF : finite, 0, type);
}

void reduce_variance(Call &call) {
    Reduction reduction(call, 1, 3);
    double correction = call.has(2) ? call.scalar(2).toDouble() : 1;
    cairn_tensor out = reduction.output(0, reduction.type());
    // PyTorch warns when too few elements are left.
    accept_if(static_cast<double>(call.tensor(0).numel()) >
              correction * static_cast<double>(c10::multiply_integers(sizes_of(out))));
    launched(
        cairn_variance(call.stream(), &out, &reduction.input(), correction, call.option<bool>()));
}

void reduce_variance_and_mean(Call &call) {
    reduce_variance(call);
    Reduction reduction(call, 1, 3);
    reduction.run(CAIRN_MEAN, 1, reduction.type());
}

// Text generation tests each token against a few special ones, where comparing all pairs is
// fastest.
void is_in(Call &call) {
    constexpr int64_t kFew = 64;
    cairn_tensor elements = call.view(0);
    const at::Tensor &tests = call.tensor(1);
    accept_if(tests.is_privateuseone() && tests.numel() <= kFew && elements.rank < CAIRN_MAX_RANK &&
              tests.scalar_type() == to_torch(elements.dtype) && elements.dtype != CAIRN_BOOL);
    at::DimVector sizes(elements.rank + 1, 1);
    sizes[0] = tests.numel();
    at::Tensor found = call.tensor(0).eq(tests.reshape(sizes)).any(0);
    call.set_result(0, call.flag(3) ? found.logical_not_() : found);
}

// The CPU's histogram takes only floats; accelerators take integers too.
void count_in_bins(Call &call) {
    cairn_tensor input = call.view(0);
    accept_if(c10::isIntegralType(to_torch(input.dtype), false));
    int64_t low = call.scalar(2).toLong();
    int64_t high = call.scalar(3).toLong();
    TORCH_CHECK(call.integer(1) > 0, "histc: bins must be > 0, but got ", call.integer(1));
    TORCH_CHECK(low <= high, "histc: max must be larger than min");
    at::Tensor counts = new_tensor({call.integer(1)}, to_torch(input.dtype));
    cairn_tensor out = view_of(counts);
    launched(cairn_histogram(call.stream(), &out, &input, low, high));
    call.set_output(0, counts);
}

void sum_real_numbers(Call &call) {
    accept_if(call.tensor(0).is_floating_point());
    const at::Tensor *given = call.given_output(0);
    at::ScalarType type = given && !call.has(3) ? given->scalar_type() : sum_type(call);
    accept_if(c10::isFloatingType(type));
    Reduction reduction(call, 1, 2);
    cairn_tensor out = reduction.output(0, type);
    at::Tensor numbers = call.tensor(0).nan_to_num(0, HUGE_VAL, -HUGE_VAL);
    cairn_tensor input = view_of(numbers);
    launched(cairn_reduce(call.stream(), CAIRN_SUM, &out, &input));
}

// The CPU's nansum takes no complex numbers, so those come here although Cairn has none either.
void sum_numbers(Call &call) {
    const at::Tensor &input = call.tensor(0);
    if (!input.is_complex())
        return sum_real_numbers(call);
    const at::Tensor *given = call.given_output(0);
    at::ScalarType type = given ? given->scalar_type() : input.scalar_type();
    at::Tensor wide = input.to(c10::promoteTypes(input.scalar_type(), at::kComplexFloat));
    at::DimVector dims = call.has(1) ? call[1].toDimVector() : at::DimVector();
    type = call[3].toOptional<at::ScalarType>().value_or(type);
    call.set_output(0, wide.masked_fill(wide.isnan(), 0).sum(dims, call.flag(2), type));
}

void scan(Call &call) {
    cairn_tensor input = call.view(0);
    int axis = axis_of(call.integer(1), input);
    cairn_tensor out = call.output(0, sizes_of(input), sum_type(call));
    accept_if(out.dtype != CAIRN_BOOL);
    launched(cairn_scan(call.stream(), reduction_of(call), &out, &input, axis));
}

void sort(Call &call) {
    cairn_tensor input = call.view(0);
    int axis = axis_of(call.integer(2), input);
    cairn_tensor values = call.output_like(0, call.tensor(0), to_torch(input.dtype));
    cairn_tensor indices = call.output_like(1, call.tensor(0), at::kLong);
    launched(cairn_sort(call.stream(), &values, &indices, &input, axis, call.flag(3)));
}

void top_k(Call &call) {
    cairn_tensor input = call.view(0);
    int axis = axis_of(call.integer(2), input);
    at::DimVector sizes(sizes_of(input));
    accept_if(call.integer(1) >= 0 && call.integer(1) <= sizes[axis] && input.dtype != CAIRN_BOOL);
    sizes[axis] = call.integer(1);
    cairn_tensor values = call.output(0, sizes, to_torch(input.dtype));
    cairn_tensor indices = call.output(1, sizes, at::kLong);
    launched(cairn_sort(call.stream(), &values, &indices, &input, axis, call.flag(3)));
}

} // namespace

NativeOps reduction_ops() {
    return {
        {"sum.dim_IntList sum.IntList_out", reduce_sum, CAIRN_SUM},
        {"mean.dim mean.out", reduce_sum, CAIRN_MEAN},
        {"prod prod.dim_int prod.int_out", reduce_sum, CAIRN_PRODUCT},
        {"max amax amax.out", reduce_extreme, CAIRN_MAX},
        {"min amin amin.out", reduce_extreme, CAIRN_MIN},
        {"argmax argmax.out", reduce_position, CAIRN_ARGMAX},
        {"argmin argmin.out", reduce_position, CAIRN_ARGMIN},
        {"max.dim max.dim_max", reduce_extreme_and_position, CAIRN_MAX},
        {"min.dim min.dim_min", reduce_extreme_and_position, CAIRN_MIN},
        {"any any.all_out any.dim any.out any.dims any.dims_out", reduce_truth, CAIRN_ANY},
        {"all all.all_out all.dim all.out all.dims all.dims_out", reduce_truth, CAIRN_ALL},
        {"linalg_vector_norm linalg_vector_norm.out", reduce_norm},
        {"var.correction var.correction_out", reduce_variance, false},
        {"std.correction std.correction_out", reduce_variance, true},
        {"var_mean.correction", reduce_variance_and_mean, false},
        {"std_mean.correction", reduce_variance_and_mean, true},
        {"isin.Tensor_Tensor", is_in},
        {"histc histc.out", count_in_bins},
        {"nansum nansum.out", sum_numbers},
        {with_variants("cumsum"), scan, CAIRN_SUM},
        {with_variants("cumprod"), scan, CAIRN_PRODUCT},
        {"sort.stable sort.values_stable", sort},
        {"topk topk.values", top_k},
    };
}

} // namespace npu
