#include "fallback/slices.h"

#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"
#include "fallback/cpu_kernels.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <cairn/private_budget.h>

#include <algorithm>
#include <numeric>

namespace npu {
namespace {

// A call of this size is never worth cutting: its slices would need as many pages.
constexpr int64_t kLeastSliceBytes = 256 << 10;

// Bounds what a kernel allocates for itself, which is outside the budget.
constexpr int64_t kMostSliceBytes = 32 << 20;

// Some kernels round differently at another alignment, so compact copies keep it to this many
// bytes.
constexpr int64_t kKeptAlignment = 64;

constexpr int64_t kPageBytes = 2 << 20;

int64_t budget_room() {
    return static_cast<int64_t>(std::min<uint64_t>(cairn_budget_room(), INT64_MAX));
}

// Half is left for the pages that operands only partly fill, and for other threads.
bool fits_bytes(int64_t bytes) {
    return bytes <= std::max(budget_room() / 2, kLeastSliceBytes);
}

int64_t storage_size(const at::Tensor &tensor) {
    return static_cast<int64_t>(tensor.storage().nbytes());
}

// A kernel may resize an out= tensor, and so needs its whole storage.
int64_t bytes_held(const at::Tensor &tensor, const c10::Argument &argument) {
    if (!tensor.is_privateuseone())
        return 0;
    return argument.is_out() ? storage_size(tensor) : span_of(tensor);
}

int64_t bytes_held(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) {
    int64_t bytes = 0;
    for (size_t i = 0; i < arguments.size(); i++)
        for (const at::Tensor &tensor : tensors_in(arguments[i]))
            bytes += bytes_held(tensor, op.schema().arguments()[i]);
    return bytes;
}

// Small operands may each lie in another page, or across two.
bool fits_pages(c10::ArrayRef<c10::IValue> values) {
    std::vector<std::pair<int64_t, int64_t>> ranges;
    for (const c10::IValue &value : values) {
        for (const at::Tensor &tensor : tensors_in(value)) {
            if (!tensor.is_privateuseone() || tensor.numel() == 0)
                continue;
            int64_t start = reinterpret_cast<intptr_t>(tensor.storage().data()) +
                            tensor.storage_offset() * tensor.element_size();
            ranges.emplace_back(start / kPageBytes, (start + span_of(tensor) - 1) / kPageBytes + 1);
        }
    }
    std::ranges::sort(ranges);
    int64_t pages = 0;
    int64_t reached = 0;
    for (auto [first, end] : ranges) {
        pages += std::max<int64_t>(end - std::max(first, reached), 0);
        reached = std::max(reached, end);
    }
    return pages * kPageBytes <= budget_room();
}

// The same order of axes, with a small gap wherever there was one, so that a kernel takes the same
// loops. Axes that overlap in memory no longer do.
at::DimVector compact_strides(const at::Tensor &tensor) {
    int64_t unit = std::max<int64_t>(kKeptAlignment / tensor.element_size(), 1);
    at::DimVector order(tensor.dim());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t axis) { return tensor.stride(axis); });
    at::DimVector strides(tensor.strides());
    int64_t old_extent = 1;
    int64_t extent = 1;
    for (int64_t axis : order) {
        int64_t stride = tensor.stride(axis);
        if (stride == 0 || tensor.size(axis) <= 1)
            continue;
        int64_t gap = stride - old_extent;
        strides[axis] = extent + (gap <= 0 ? 0 : extent == 1 ? 1 : (gap - 1) % unit + 1);
        old_extent = stride * tensor.size(axis);
        extent = strides[axis] * tensor.size(axis);
    }
    return strides;
}

at::Tensor without_repeats(at::Tensor tensor) {
    for (int64_t axis = 0; axis < tensor.dim(); axis++)
        if (tensor.stride(axis) == 0 && tensor.size(axis) > 1)
            tensor = slice_of(tensor, axis, 0, 1);
    return tensor;
}

// Undefined unless the copy would hold at most half as many bytes.
at::Tensor compact_copy(const at::Tensor &tensor, int64_t held) {
    at::DimVector strides = compact_strides(tensor);
    int64_t shift = tensor.storage_offset() % (kKeptAlignment / tensor.element_size());
    auto size = static_cast<int64_t>(
        at::detail::computeStorageNbytes(tensor.sizes(), strides, tensor.itemsize(), shift));
    if (held <= kLeastSliceBytes || size > held / 2)
        return {};
    at::Tensor copy = view_in(new_tensor({size / tensor.element_size()}, tensor.scalar_type()),
                              tensor.sizes(), strides, shift);
    copy._set_conj(tensor.is_conj());
    copy._set_neg(tensor.is_neg());
    return copy;
}

bool are_one_view(const at::Tensor &a, const at::Tensor &b) {
    return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.dtype() == b.dtype() &&
           a.sizes() == b.sizes() && a.strides() == b.strides();
}

// Copies would hide an overlap that the kernel should refuse.
bool writes_over_an_operand(const c10::OperatorHandle &op, const torch::jit::Stack &stack) {
    for (size_t i = 0; i < stack.size(); i++) {
        if (!stack[i].isTensor() || !stack[i].toTensor().defined() ||
            access_of(op, stack.data(), i) == CAIRN_READ)
            continue;
        for (const c10::IValue &value : stack)
            for (const at::Tensor &other : tensors_in(value))
                if (at::get_overlap_status(stack[i].toTensor(), other) ==
                    at::MemOverlapStatus::Partial)
                    return true;
    }
    return false;
}

class CompactCopies {
public:
    at::Tensor add(const at::Tensor &tensor, int64_t held, int access) {
        auto found = std::ranges::find_if(
            copies_, [&](const Alias &known) { return are_one_view(known.device, tensor); });
        if (found == copies_.end() || tensor.numel() == 0) {
            at::Tensor copy = held > 0 ? compact_copy(tensor, held) : at::Tensor();
            if (!copy.defined())
                return tensor;
            found = copies_.insert(copies_.end(), {tensor, copy});
        }
        if ((access & CAIRN_READ) && !(found->access & CAIRN_READ))
            without_repeats(found->host).copy_(without_repeats(tensor));
        if (access & CAIRN_WRITE)
            found->device = tensor;
        found->access |= access;
        return found->host;
    }

    void write_back() const {
        for (const auto &[own, copy, access] : copies_) {
            if (!(access & CAIRN_WRITE))
                continue;
            if (own.sizes() != copy.sizes()) {
                own.resize_(copy.sizes());
                own.as_strided_(copy.sizes(),
                                at::infer_dense_strides(copy.sizes(), copy.strides()));
            }
            without_repeats(own).copy_(without_repeats(copy));
        }
    }

    at::Tensor original(const at::Tensor &result) const {
        auto found = std::ranges::find_if(
            copies_, [&](const Alias &known) { return known.host.is_same(result); });
        return found == copies_.end() ? result : found->device;
    }

private:
    std::vector<Alias> copies_; // `host` is the copy, which is on the device too
};

} // namespace

bool has_budget() {
    return cairn_budget_room() != UINT64_MAX;
}

bool fits_budget(c10::ArrayRef<c10::IValue> values) {
    int64_t bytes = 0;
    for (const c10::IValue &value : values)
        for (const at::Tensor &tensor : tensors_in(value))
            bytes += tensor.is_privateuseone() ? span_of(tensor) : 0;
    return fits_bytes(bytes) && (bytes <= kLeastSliceBytes || fits_pages(values));
}

bool is_large(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) {
    at::DimVector broadcast;
    int64_t itemsize = 0;
    int64_t count = 0;
    for (const c10::IValue &value : arguments) {
        for (const at::Tensor &tensor : tensors_in(value)) {
            // Stand-ins for the sparse tensors and lazy zeros of the CPU have no bytes to move.
            if (!tensor.has_storage() || tensor._is_zerotensor())
                return false;
            if (at::are_expandable(broadcast, tensor.sizes()))
                broadcast = at::infer_size_dimvector(broadcast, tensor.sizes());
            itemsize = std::max(itemsize, tensor.element_size());
            count += value.isTensor() && tensor.numel() > 1;
        }
    }
    // A kernel may allocate its result, and a copy of each operand in the widest dtype.
    double allocated = static_cast<double>(itemsize * (count + 1));
    for (int64_t size : broadcast)
        allocated *= static_cast<double>(size);
    int64_t limit = std::clamp(budget_room() / 2, kLeastSliceBytes, 2 * kMostSliceBytes);
    return allocated > static_cast<double>(limit) || !fits_bytes(bytes_held(op, arguments)) ||
           !fits_pages(arguments);
}

int64_t slice_bytes() {
    return std::clamp(budget_room() / 4, kLeastSliceBytes, kMostSliceBytes);
}

int64_t span_of(const at::Tensor &tensor) {
    return static_cast<int64_t>(
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()));
}

std::vector<at::Tensor> tensors_in(const c10::IValue &value) {
    std::vector<at::Tensor> tensors;
    map_tensors(value, [&](const at::Tensor &tensor) { return tensors.emplace_back(tensor); });
    return tensors;
}

bool is_among(std::string_view word, std::string_view words) {
    for (size_t start = 0; start < words.size();) {
        size_t end = std::min(words.find(' ', start), words.size());
        if (words.substr(start, end - start) == word)
            return true;
        start = end + 1;
    }
    return false;
}

std::string_view base_name(const c10::OperatorHandle &op) {
    std::string_view name = op.schema().name();
    return name.substr(name.rfind(':') + 1);
}

at::Tensor view_in(const at::Tensor &tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
                   int64_t shift) {
    at::Tensor view = view_on(tensor.storage(), tensor);
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides,
                                                      tensor.storage_offset() + shift);
    return view;
}

at::Tensor slice_of(const at::Tensor &tensor, int64_t axis, int64_t start, int64_t length) {
    at::DimVector sizes(tensor.sizes());
    sizes[axis] = length;
    return view_in(tensor, sizes, tensor.strides(), start * tensor.stride(axis));
}

void lay_out_output(const at::Tensor &out, at::IntArrayRef sizes, at::IntArrayRef strides) {
    if (at::native::resize_output(out, sizes))
        out.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

// Queued copies of earlier slices would make their bytes valid again, so they come first. The
// caller is already raising an error, and an error that this wait finds adds nothing to it.
void mark_invalid(const c10::OperatorHandle &op, const at::Tensor &tensor) {
    std::optional<cairn_operand> operand = operand_of(tensor, CAIRN_WRITE);
    if (!operand || capturing_stream())
        return;
    cairn_stream *stream = current_stream();
    without_gil([&] { cairn_stream_synchronize(stream); });
    cairn_host_end(op.schema().name().c_str(), &*operand, 1, CAIRN_HOST_FAILED);
}

void run_compacted(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    if (fits_bytes(bytes_held(op, stack)) || writes_over_an_operand(op, stack))
        return run_whole(op, stack);
    CompactCopies copies;
    for (size_t i = 0; i < stack.size(); i++) {
        const c10::Argument &argument = op.schema().arguments()[i];
        cairn_access access = access_of(op, stack.data(), i);
        stack[i] = map_tensors(stack[i], [&](const at::Tensor &tensor) {
            return copies.add(tensor, bytes_held(tensor, argument), access);
        });
    }
    run_whole(op, stack);
    copies.write_back();
    for (c10::IValue &result : stack)
        result = map_tensors(result, [&](const at::Tensor &t) { return copies.original(t); });
}

} // namespace npu
