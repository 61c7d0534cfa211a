#include "fallback/rewrites.h"

#include "device/device.h"
#include "device/storage.h"
#include "device/streams.h"
#include "fallback/cpu_kernels.h"
#include "fallback/slices.h"

#include <ATen/ops/_unique2.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <array>
#include <limits>

namespace npu {
namespace {

// The results, or nothing for arguments that are left to the kernel.
using Rewritten = std::optional<std::vector<at::Tensor>>;
using RewrittenArguments = const torch::jit::Stack &;

// Small enough that what the kernel allocates for each element, such as indices, fits too.
std::vector<at::Tensor> flat_slices(const at::Tensor &tensor) {
    return tensor.reshape(-1).split(slice_bytes() / 16);
}

at::Tensor counting(int64_t end) {
    return at::arange(end, at::device(device()).dtype(at::kLong));
}

void check_indices(const at::Tensor &index, int64_t size) {
    for (int64_t extreme : {index.min().item().toLong(), index.max().item().toLong()})
        TORCH_CHECK_INDEX(extreme >= -size && extreme < size, "index ", extreme,
                          " is out of bounds for ", size, " elements");
}

Rewritten take_by_index(RewrittenArguments given) {
    const at::Tensor &self = given[0].toTensor();
    const at::Tensor &index = given[1].toTensor();
    if (index.scalar_type() != at::kLong || index.numel() == 0)
        return {};
    check_indices(index, self.numel());
    at::Tensor places = index.reshape(-1).remainder(self.numel());
    return {{self.reshape(-1).index_select(0, places).view(index.sizes())}};
}

Rewritten put_by_index(RewrittenArguments given) {
    const at::Tensor &self = given[0].toTensor();
    const at::Tensor &index = given[1].toTensor();
    const at::Tensor &values = given[2].toTensor();
    if (index.scalar_type() != at::kLong || index.numel() == 0 || values.numel() != index.numel() ||
        values.dtype() != self.dtype() || self.is_alias_of(values) || self.is_alias_of(index))
        return {};
    check_indices(index, self.numel());
    at::Tensor table = self.contiguous();
    table.view(-1).index_put_({index.reshape(-1)}, values.reshape(-1), given[3].toBool());
    return {{table.is_same(self) ? self : self.copy_(table)}};
}

Rewritten fill_by_index(RewrittenArguments given) {
    const at::Tensor &self = given[0].toTensor();
    const at::Tensor &index = given[2].toTensor();
    if (index.scalar_type() != at::kLong || index.dim() > 1 || index.numel() == 0 ||
        self.dim() == 0 || (given[3].isTensor() && given[3].toTensor().dim() > 0))
        return {};
    int64_t axis = c10::maybe_wrap_dim(given[1].toInt(), self.dim());
    check_indices(index, self.size(axis));
    at::Tensor value = new_tensor({}, self.scalar_type());
    value.fill_(given[3].isTensor() ? given[3].toTensor().item() : given[3].toScalar());
    c10::List<std::optional<at::Tensor>> indices;
    indices.resize(axis);
    indices.push_back(index.reshape(-1));
    return {{self.index_put_(indices, value)}};
}

Rewritten both_extremes(RewrittenArguments given) {
    const at::Tensor &self = given[0].toTensor();
    at::DimVector axes;
    if (!given[1].isNone())
        axes.push_back(given[1].toInt());
    return {{self.amin(axes, given[2].toBool()), self.amax(axes, given[2].toBool())}};
}

// Quickselect. Each pivot is the median of a sample, so each round drops about half of the values.
at::Tensor select_by_rank(at::Tensor values, int64_t rank) {
    constexpr int64_t kSample = 1 << 12;
    for (;;) {
        int64_t stride = (values.numel() / kSample) | 1;
        at::Tensor pivot = values.slice(0, 0, values.numel(), stride).contiguous().median();
        at::Tensor is_below = values.lt(pivot);
        if (rank < is_below.sum().item().toLong()) {
            values = values.masked_select(is_below);
            continue;
        }
        at::Tensor is_above = values.gt(pivot);
        int64_t others = values.numel() - is_above.sum().item().toLong();
        if (rank < others)
            return pivot;
        values = values.masked_select(is_above);
        rank -= others;
    }
}

Rewritten lower_median(const at::Tensor &self, bool ignores_nans) {
    if (self.scalar_type() == at::kBool)
        return {};
    at::Tensor values = self.reshape(-1);
    at::Tensor is_nan = values.isnan();
    int64_t nans = is_nan.sum().item().toLong();
    if (nans == values.numel() || (nans > 0 && !ignores_nans))
        return {{self.new_full({}, std::numeric_limits<double>::quiet_NaN())}};
    if (nans > 0)
        values = values.masked_select(is_nan.logical_not_());
    return {{select_by_rank(values, (values.numel() - 1) / 2)}};
}

// The distinct values must fit the budget. NaNs all differ, so no value finds their places.
Rewritten distinct_values(const at::Tensor &self, bool wants_inverse, bool wants_counts) {
    if (self.is_floating_point() && self.isnan().any().item().toBool())
        return {};
    at::Tensor values = self.new_empty({0});
    at::Tensor counts = self.new_empty({0}, at::kLong);
    for (const at::Tensor &slice : flat_slices(self)) {
        auto [own, unused, times] = at::_unique2(slice, true, false, true);
        torch::jit::Stack merged = {at::cat({values, own}), true, true, false};
        run_whole(c10::Dispatcher::singleton().findSchemaOrThrow("aten::_unique2", ""), merged);
        values = merged[0].toTensor();
        counts = counts.new_zeros(values.sizes())
                     .index_add_(0, merged[1].toTensor(), at::cat({counts, times}));
    }
    at::Tensor inverse = counts.new_empty({0});
    // searchsorted takes no bools.
    at::ScalarType type = self.scalar_type() == at::kBool ? at::kByte : self.scalar_type();
    if (wants_inverse)
        inverse = at::searchsorted(values.to(type), self.to(type).contiguous());
    return {{values, inverse, wants_counts ? counts : counts.new_empty({0})}};
}

Rewritten distinct_without_counts(RewrittenArguments given) {
    Rewritten results = distinct_values(given[0].toTensor(), given[2].toBool(), false);
    if (results)
        results->pop_back();
    return results;
}

// Weights are added up in order, so each slice starts from the sums so far, as its first weights.
Rewritten count_in_slices(RewrittenArguments given) {
    const at::Tensor &self = given[0].toTensor();
    std::vector<at::Tensor> weights = tensors_in(given[1]);
    if (self.dim() != 1 || !c10::isIntegralType(self.scalar_type(), false) ||
        given[2].toInt() < 0 || (!weights.empty() && weights[0].sizes() != self.sizes()))
        return {};
    int64_t bins = std::max(self.max().item().toLong() + 1, given[2].toInt());
    std::vector<at::Tensor> slices = flat_slices(self);
    weights = weights.empty() ? weights : flat_slices(weights[0]);
    auto count = [bins](const at::Tensor &values, const c10::IValue &own_weights) {
        torch::jit::Stack stack = {values, own_weights, bins};
        run_compacted(c10::Dispatcher::singleton().findSchemaOrThrow("aten::bincount", ""), stack);
        return stack[0].toTensor();
    };
    at::Tensor sums = count(slices[0], weights.empty() ? c10::IValue() : weights[0]);
    at::Tensor each_bin = counting(bins);
    for (size_t i = 1; i < slices.size(); i++)
        sums = weights.empty() ? sums.add_(count(slices[i], {}))
                               : count(at::cat({each_bin, slices[i]}),
                                       at::cat({sums, weights[i].to(sums.scalar_type())}));
    return {{sums}};
}

// The kernel counts in the input's dtype, so the sum is its own only while that is exact.
Rewritten histogram_in_slices(RewrittenArguments given) {
    const at::Tensor &self = given[0].toTensor();
    if (self.scalar_type() != at::kFloat && self.scalar_type() != at::kDouble)
        return {};
    at::Scalar low = given[2].toScalar();
    at::Scalar high = given[3].toScalar();
    if (low.toDouble() == high.toDouble()) {
        low = self.min().item();
        high = self.max().item();
    }
    at::Tensor counts;
    for (const at::Tensor &slice : flat_slices(self)) {
        at::Tensor own = slice.histc(given[1].toInt(), low, high).to(at::kLong);
        counts = counts.defined() ? counts.add_(own) : own;
    }
    if (self.scalar_type() == at::kFloat &&
        counts.max().item().toLong() > (1 << std::numeric_limits<float>::digits))
        return {};
    return {{counts.to(self.scalar_type())}};
}

// Bags need only the rows that they pick, so the kernel gets a table of those.
Rewritten bags_of_picked_rows(const c10::OperatorHandle &op, RewrittenArguments given) {
    constexpr int64_t kMaximum = 2;
    const at::Tensor &table = given[0].toTensor();
    const at::Tensor &indices = given[1].toTensor();
    if (table.dim() != 2 || !table.is_contiguous() || indices.numel() == 0 ||
        (indices.scalar_type() != at::kLong && indices.scalar_type() != at::kInt))
        return {};
    auto [rows, places, unused] = at::_unique2(indices, true, true);
    if (rows[0].item().toLong() < 0 || rows[-1].item().toLong() >= table.size(0))
        return {};
    torch::jit::Stack stack = given;
    stack[0] = table.index_select(0, rows);
    stack[1] = places.to(indices.scalar_type());
    // A padding index chooses another kernel, even if no bag has it.
    if (int64_t padding = given[8].toInt(); padding >= 0) {
        at::Tensor found = rows.eq(padding).nonzero();
        stack[8] = found.numel() > 0 ? found.item().toLong() : rows.numel();
    }
    run_compacted(op, stack);
    std::vector<at::Tensor> results;
    for (const c10::IValue &result : stack)
        results.push_back(result.toTensor());
    if (given[4].toInt() == kMaximum) {
        at::Tensor is_empty = results[2].narrow(0, 0, results[3].size(0)).eq(0).unsqueeze(1);
        results[3] = rows.take(results[3].to(at::kLong)).masked_fill_(is_empty, 0);
    }
    return results;
}

// The kernel changes only the rows that are picked, each by itself.
Rewritten renorm_picked_rows(const c10::OperatorHandle &op, RewrittenArguments given) {
    const at::Tensor &table = given[0].toTensor();
    const at::Tensor &indices = given[1].toTensor();
    if (table.dim() != 2 || !table.is_contiguous() || indices.numel() == 0 ||
        (indices.scalar_type() != at::kLong && indices.scalar_type() != at::kInt))
        return {};
    check_indices(indices, table.size(0));
    at::Tensor rows = std::get<0>(at::_unique2(indices.to(at::kLong).remainder(table.size(0))));
    for (const at::Tensor &some : rows.split(slice_bytes() / span_of(table[0]) + 1)) {
        torch::jit::Stack stack = {table.index_select(0, some), counting(some.numel()), given[2],
                                   given[3]};
        run_whole(op, stack);
        table.index_copy_(0, some, stack[0].toTensor());
    }
    return {{table}};
}

// The kernel steps along the diagonal, so it gets a matrix whose every row is a copy of that.
Rewritten trace_of_diagonal(const c10::OperatorHandle &op, const at::Tensor &self) {
    if (self.dim() != 2)
        return {};
    at::Tensor diagonal = self.diagonal().contiguous();
    torch::jit::Stack stack = {diagonal.expand({diagonal.numel(), diagonal.numel()})};
    run_whole(op, stack);
    return {{stack[0].toTensor()}};
}

Rewritten distinct_runs(RewrittenArguments given) {
    const at::Tensor &self = given[0].toTensor();
    if (!given[3].isNone())
        return {};
    at::Tensor values = self.reshape(-1);
    at::Tensor is_start =
        at::cat({values.new_ones({1}, at::kBool), values.slice(0, 1).ne(values.slice(0, 0, -1))});
    at::Tensor starts = is_start.nonzero().view(-1);
    at::Tensor inverse =
        given[1].toBool() ? is_start.cumsum(0).sub_(1).view(self.sizes()) : starts.new_empty({0});
    at::Tensor counts = given[2].toBool()
                            ? starts.diff(1, 0, {}, starts.new_full({1}, self.numel()))
                            : starts.new_empty({0});
    return {{values.index_select(0, starts), inverse, counts}};
}

// Ops that only move or compare elements are native on the real and imaginary parts.
bool run_on_parts(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    constexpr std::string_view kMoves = "cat flip roll index index_select gather tril triu equal";
    if (!is_among(base_name(op), kMoves) || op.schema().is_mutable())
        return false;
    std::vector<at::Tensor> values = tensors_in(stack[0]);
    if (base_name(op) == "equal")
        values.push_back(stack[1].toTensor());
    if (values.empty() || !std::ranges::all_of(values, [](const at::Tensor &tensor) {
            return tensor.is_complex() && !tensor.is_conj();
        }))
        return false;
    std::array<torch::jit::Stack, 2> parts = {stack, stack};
    for (int part : {0, 1}) {
        for (c10::IValue &value : parts.at(part))
            value = map_tensors(value, [part](const at::Tensor &tensor) {
                return tensor.is_complex() ? at::view_as_real(tensor).select(-1, part) : tensor;
            });
        op.callBoxed(parts.at(part));
    }
    const c10::IValue &real = parts[0][0];
    const c10::IValue &imaginary = parts[1][0];
    if (real.isBool())
        stack = {real.toBool() && imaginary.toBool()};
    else
        stack = {at::complex(real.toTensor(), imaginary.toTensor())};
    return true;
}

Rewritten rewrite_of(const c10::OperatorHandle &op, RewrittenArguments given) {
    std::string_view name = base_name(op);
    if (name == "aminmax")
        return both_extremes(given);
    if (name == "trace")
        return trace_of_diagonal(op, given[0].toTensor());
    if (capturing_stream()) // the rest read values on the way
        return {};
    if (name == "take")
        return take_by_index(given);
    if (name == "put_")
        return put_by_index(given);
    if (name == "index_fill_")
        return fill_by_index(given);
    if (is_among(name, "median nanmedian") && given.size() == 1)
        return lower_median(given[0].toTensor(), name == "nanmedian");
    if (name == "_unique2")
        return distinct_values(given[0].toTensor(), given[2].toBool(), given[3].toBool());
    if (name == "_unique")
        return distinct_without_counts(given);
    if (name == "unique_consecutive")
        return distinct_runs(given);
    if (name == "embedding_renorm_")
        return renorm_picked_rows(op, given);
    if (name == "bincount")
        return count_in_slices(given);
    if (name == "histc")
        return histogram_in_slices(given);
    if (is_among(name, "_embedding_bag _embedding_bag_forward_only"))
        return bags_of_picked_rows(op, given);
    return {};
}

} // namespace

bool run_rewritten(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    if (fits_budget(stack))
        return false;
    if (run_on_parts(op, stack))
        return true;
    if (!stack[0].isTensor())
        return false;
    const at::Tensor &self = stack[0].toTensor();
    if (!self.is_privateuseone() || !to_cairn(self.scalar_type()) || self.numel() == 0)
        return false;
    std::vector<at::Tensor> outs;
    for (size_t i = 0; i < stack.size(); i++)
        if (op.schema().arguments()[i].is_out())
            for (const at::Tensor &out : tensors_in(stack[i]))
                outs.push_back(out);
    if (std::ranges::any_of(outs,
                            [&](const at::Tensor &out) { return out.dtype() != self.dtype(); }))
        return false;
    Rewritten results = rewrite_of(op, stack);
    if (!results)
        return false;
    for (size_t k = 0; k < outs.size(); k++) {
        at::Tensor &result = (*results)[k];
        lay_out_output(outs[k], result.sizes(), result.strides());
        result = outs[k].copy_(result);
    }
    stack.assign(results->begin(), results->end());
    return true;
}

} // namespace npu
