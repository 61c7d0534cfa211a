// The CPU's kernels take a line's elements one after another. So a slice that starts from what the
// slices before it left has the bits of the whole.
#include "fallback/long_lines.h"

#include "device/storage.h"
#include "device/streams.h"
#include "fallback/slices.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cmath>

namespace npu {
namespace {

// Leaves room for indices and copies, so that a slice's own calls are not cut again.
int64_t line_slice_length() {
    return slice_bytes() / 32;
}

at::Tensor first_line(const at::Tensor &tensor, int64_t axis, int64_t length) {
    return view_in(tensor, {length}, {tensor.stride(axis)});
}

bool is_long_line(const at::Tensor &tensor, int64_t axis) {
    return tensor.numel() == tensor.size(axis) && tensor.numel() > line_slice_length() + 1;
}

// The arguments are (self, values, indices, dim), and nothing is returned.
bool scan_extremes(bool is_maximum, torch::jit::Stack &stack) {
    const at::Tensor &self = stack[0].toTensor();
    int64_t axis = c10::maybe_wrap_dim(stack[3].toInt(), self.dim());
    int64_t size = self.numel();
    if (!is_long_line(self, axis) || stack[1].toTensor().sizes() != self.sizes() ||
        stack[2].toTensor().sizes() != self.sizes())
        return false;
    at::Tensor line = first_line(self, axis, size);
    at::Tensor values = first_line(stack[1].toTensor(), axis, size);
    at::Tensor indices = first_line(stack[2].toTensor(), axis, size);
    at::Tensor best = slice_of(line, 0, 0, 1);
    at::Tensor place = indices.new_zeros({1});
    for (int64_t start = 0, step = line_slice_length(); start < size; start += step) {
        int64_t length = std::min(step, size - start);
        at::Tensor part = at::cat({best, slice_of(line, 0, start, length)});
        auto [own, places] = is_maximum ? part.cummax(0) : part.cummin(0);
        places = at::where(places.eq(0), place, places.add(start - 1));
        slice_of(values, 0, start, length).copy_(slice_of(own, 0, 1, length));
        slice_of(indices, 0, start, length).copy_(slice_of(places, 0, 1, length));
        best = slice_of(own, 0, length, 1);
        place = slice_of(places, 0, length, 1);
    }
    stack.clear();
    return true;
}

// The kernel's running value is a double. For 16 bits it is a float, which no call could carry on.
bool scan_log_sums(torch::jit::Stack &stack) {
    const at::Tensor &self = stack[0].toTensor();
    int64_t axis = c10::maybe_wrap_dim(stack[1].toInt(), self.dim());
    int64_t size = self.numel();
    if (!is_long_line(self, axis) ||
        (self.scalar_type() != at::kFloat && self.scalar_type() != at::kDouble))
        return false;
    at::Tensor line = first_line(self, axis, size);
    at::Tensor sums = new_tensor(self.sizes(), self.scalar_type());
    at::Tensor last = self.new_full({1}, -HUGE_VAL, at::kDouble);
    for (int64_t start = 0, step = line_slice_length(); start < size; start += step) {
        int64_t length = std::min(step, size - start);
        at::Tensor own = at::cat({last, slice_of(line, 0, start, length)}).logcumsumexp(0);
        slice_of(sums.view(-1), 0, start, length).copy_(slice_of(own, 0, 1, length));
        last = slice_of(own, 0, length, 1);
    }
    stack = {sums};
    return true;
}

// What a place starts from, if its own value is left out.
at::Scalar neutral_for(std::string_view reduce, const at::Tensor &values) {
    bool is_maximum = reduce == "amax";
    if (!is_maximum && reduce != "amin")
        return reduce == "prod" ? 1 : 0;
    if (values.is_floating_point())
        return is_maximum ? -HUGE_VAL : HUGE_VAL;
    return (is_maximum ? values.min() : values.max()).item();
}

// Each slice of the values goes into a table of just the places that it picks.
void scatter_into_line(const at::Tensor &line, const at::Tensor &index, const at::Tensor &values,
                       std::string_view reduce, bool includes_self) {
    for (int64_t extreme : {index.min().item().toLong(), index.max().item().toLong()})
        TORCH_CHECK(extreme >= 0 && extreme < line.numel(), "index ", extreme,
                    " is out of bounds for ", line.numel(), " elements");
    if (!includes_self)
        line.scatter_(0, index, neutral_for(reduce, values));
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::scatter_reduce_", "two");
    std::string each(reduce == "mean" ? "sum" : reduce);
    for (int64_t start = 0, step = line_slice_length(); start < index.numel(); start += step) {
        int64_t length = std::min(step, index.numel() - start);
        auto [picks, places, unused] =
            at::_unique2(slice_of(index, 0, start, length).to(at::kLong).contiguous(), true, true);
        at::Tensor terms = slice_of(values, 0, start, length).contiguous();
        torch::jit::Stack stack = {line.gather(0, picks), 0, places, terms, each, true};
        run_whole(op, stack);
        line.scatter_(0, picks, stack[0].toTensor());
    }
    if (reduce != "mean")
        return;
    at::Tensor counts = line.new_full(line.sizes(), includes_self ? 1 : 0);
    counts.scatter_add_(0, index, line.new_ones({1}).expand(index.sizes()));
    counts.masked_fill_(counts.eq(0), 1);
    if (line.is_floating_point())
        line.div_(counts);
    else
        line.div_(counts, "floor");
}

// Whatever the kernel would refuse is left to it.
bool is_plain_scatter(const torch::jit::Stack &stack, int64_t axis) {
    const at::Tensor &self = stack[0].toTensor();
    const at::Tensor &index = stack[2].toTensor();
    const at::Tensor &values = stack[3].toTensor();
    bool is_plain = index.numel() > 0 && index.dim() == self.dim() && values.dim() == self.dim() &&
                    (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt) &&
                    values.dtype() == self.dtype() && to_cairn(self.scalar_type()) &&
                    self.scalar_type() != at::kBool &&
                    is_among(stack[4].toStringView(), "sum mean prod amax amin");
    for (int64_t own = 0; is_plain && own < self.dim(); own++)
        is_plain = index.size(own) <= values.size(own) &&
                   (own == axis || index.size(own) <= self.size(own));
    return is_plain;
}

// The arguments are (self, dim, index, src, reduce, include_self). Several lines are only trimmed
// to the index's size, after which they can be cut as a batch.
bool scatter_along_lines(bool is_in_place, torch::jit::Stack &stack) {
    const at::Tensor &self = stack[0].toTensor();
    const at::Tensor &index = stack[2].toTensor();
    const at::Tensor &given = stack[3].toTensor();
    int64_t axis = c10::maybe_wrap_dim(stack[1].toInt(), self.dim());
    if (!is_plain_scatter(stack, axis) ||
        (is_in_place && (at::has_internal_overlap(self) == at::MemOverlap::Yes ||
                         self.is_alias_of(given) || self.is_alias_of(index))))
        return false;
    at::DimVector sizes(index.sizes());
    sizes[axis] = self.size(axis);
    int64_t count = index.size(axis);
    bool is_one_line = index.numel() == count;
    if (is_one_line ? capturing_stream() != nullptr
                    : self.sizes().equals(sizes) && given.sizes() == index.sizes())
        return false;
    at::Tensor target = is_in_place ? self : self.clone(at::MemoryFormat::Contiguous);
    if (is_one_line)
        scatter_into_line(first_line(target, axis, sizes[axis]), first_line(index, axis, count),
                          first_line(given, axis, count), stack[4].toStringView(),
                          stack[5].toBool());
    else
        view_in(target, sizes, target.strides())
            .scatter_reduce_(axis, index, view_in(given, index.sizes(), given.strides()),
                             stack[4].toStringView(), stack[5].toBool());
    stack = {target};
    return true;
}

} // namespace

bool run_along_a_long_line(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    std::string_view name = base_name(op);
    const std::vector<c10::Argument> &arguments = op.schema().arguments();
    if (!is_among(name,
                  "_cummax_helper _cummin_helper _logcumsumexp scatter_reduce scatter_reduce_") ||
        arguments.back().is_out() || stack[0].toTensor().dim() == 0 || fits_budget(stack))
        return false;
    if (name.starts_with("scatter"))
        return scatter_along_lines(name.ends_with('_'), stack);
    return name == "_logcumsumexp" ? scan_log_sums(stack)
                                   : scan_extremes(name == "_cummax_helper", stack);
}

} // namespace npu
