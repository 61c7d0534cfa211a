#include "device/storage.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/profiler.h"
#include "device/streams.h"
#include "device/waits.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <cairn/private_memory.h>
#include <cairn/private_profile.h>

#include <algorithm>
#include <array>

namespace npu {
namespace {

void free_buffer(void *context) {
    auto *buffer = static_cast<cairn_buffer *>(context);
    if (!c10::memoryProfilingEnabled())
        return cairn_buffer_free(buffer);
    void *address = cairn_buffer_address(buffer);
    auto size = static_cast<int64_t>(cairn_buffer_size(buffer));
    int index = cairn_buffer_device(buffer);
    cairn_buffer_free(buffer);
    report_memory(address, -size, index);
}

c10::DataPtr own_buffer(cairn_buffer *buffer, c10::Device where) {
    void *address = cairn_buffer_address(buffer);
    if (c10::memoryProfilingEnabled())
        report_memory(address, static_cast<int64_t>(cairn_buffer_size(buffer)),
                      cairn_buffer_device(buffer));
    return {address, buffer, free_buffer, where};
}

cairn_tensor bytes_of(cairn_buffer *buffer, int64_t offset, int64_t size) {
    return {buffer, offset, CAIRN_UINT8, 1, {size}, {1}};
}

// Bytes at a bare address, in the device's memory or the host's.
class BytesAt {
public:
    BytesAt(const void *address, size_t size) {
        cairn_buffer *buffer = cairn_buffer_at(address);
        if (!buffer) {
            check(cairn_buffer_wrap(const_cast<void *>(address), size, &buffer));
            wrapped_.reset(buffer);
        }
        const auto *start = static_cast<const char *>(cairn_buffer_address(buffer));
        view_ = bytes_of(buffer, static_cast<const char *>(address) - start,
                         static_cast<int64_t>(size));
    }

    const cairn_tensor *view() const { return &view_; }

private:
    cairn_tensor view_;
    std::unique_ptr<cairn_buffer, void (*)(cairn_buffer *)> wrapped_{nullptr, cairn_buffer_free};
};

// Device memory may not be in RAM, so an op copies it. Any stream may have used either side.
void copy_bytes(void *to, const void *from, size_t size) {
    if (size == 0)
        return;
    wait_for([] { return cairn_synchronize(); });
    BytesAt target(to, size);
    BytesAt source(from, size);
    cairn_stream *stream = current_stream();
    wait_for([&] { return cairn_copy(stream, target.view(), source.view()); });
    wait_for([&] { return cairn_stream_synchronize(stream); });
}

c10::CachingAllocator::Stat stat_of(int index, cairn_gauge_kind kind) {
    cairn_gauge gauge = cairn_memory_gauge(index, kind);
    c10::CachingAllocator::Stat stat;
    stat.current = gauge.current;
    stat.peak = gauge.peak;
    stat.allocated = gauge.added;
    stat.freed = gauge.removed;
    return stat;
}

struct DeviceAllocator final : c10::DeviceAllocator {
    c10::DataPtr allocate(size_t size) override {
        cairn_buffer *buffer = nullptr;
        without_gil([&] { check(cairn_buffer_allocate(current_stream(), size, &buffer)); });
        return own_buffer(buffer, device());
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        copy_bytes(to, from, size);
    }

    bool initialized() override { return true; }

    void emptyCache(c10::MempoolId_t) override {
        wait_for([] { return cairn_memory_empty_cache(); });
    }

    void recordStream(const c10::DataPtr &data, c10::Stream stream) override {
        record_stream(data, stream);
    }

    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
        index = check_device({kType, index});
        constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
        c10::CachingDeviceAllocator::DeviceStats stats;
        stats.allocated_bytes[all] = stat_of(index, CAIRN_ALLOCATED_BYTES);
        stats.active_bytes[all] = stat_of(index, CAIRN_ACTIVE_BYTES);
        stats.reserved_bytes[all] = stat_of(index, CAIRN_RESERVED_BYTES);
        stats.allocation[all] = stat_of(index, CAIRN_ALLOCATIONS);
        stats.segment[all] = stat_of(index, CAIRN_SEGMENTS);
        stats.num_alloc_retries = stat_of(index, CAIRN_ALLOCATION_RETRIES).allocated;
        stats.num_ooms = stat_of(index, CAIRN_ALLOCATION_FAILURES).allocated;
        stats.num_device_alloc = stats.segment[all].allocated;
        stats.num_device_free = stats.segment[all].freed;
        return stats;
    }

    void resetAccumulatedStats(c10::DeviceIndex index) override {
        cairn_memory_reset_totals(check_device({kType, index}));
    }
    void resetPeakStats(c10::DeviceIndex index) override {
        cairn_memory_reset_peaks(check_device({kType, index}));
    }

    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
        index = check_device({kType, index});
        return {cairn_memory_room(index), cairn_memory_total()};
    }
};

struct PinnedAllocator final : at::HostAllocator {
    c10::DataPtr allocate(size_t size) override {
        cairn_buffer *buffer = nullptr;
        without_gil([&] { check(cairn_buffer_allocate_pinned(size, &buffer)); });
        return own_buffer(buffer, c10::kCPU);
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        copy_bytes(to, from, size);
    }

    // Every op that uses pinned memory has already recorded its stream.
    bool record_event(void *data, void *, c10::Stream) override { return cairn_is_pinned(data); }

    void empty_cache() override {
        wait_for([] { return cairn_memory_empty_pinned_cache(); });
    }

    at::HostStats get_stats() override {
        at::HostStats stats;
        stats.active_bytes = stats.allocated_bytes = stat_of(CAIRN_ALL_DEVICES, CAIRN_PINNED_BYTES);
        return stats;
    }

    void reset_accumulated_stats() override { cairn_memory_reset_totals(CAIRN_ALL_DEVICES); }
    void reset_peak_stats() override { cairn_memory_reset_peaks(CAIRN_ALL_DEVICES); }
};

// In the order of cairn_dtype.
constexpr std::array kDtypes = {at::kBool, at::kByte, at::kChar,     at::kShort, at::kInt,
                                at::kLong, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

} // namespace

c10::Allocator *device_allocator() {
    static auto *allocator = new DeviceAllocator();
    return allocator;
}

c10::Allocator *pinned_allocator() {
    static auto *allocator = new PinnedAllocator();
    return allocator;
}

void register_allocators() {
    c10::SetAllocator(kType, device_allocator());
    at::setHostAllocator(kType, static_cast<at::HostAllocator *>(pinned_allocator()));
}

cairn_buffer *buffer_of(const c10::DataPtr &data) {
    return data.cast_context<cairn_buffer>(free_buffer);
}

void record_stream(const c10::DataPtr &data, const c10::Stream &stream) {
    if (cairn_buffer *buffer = buffer_of(data))
        check(cairn_buffer_record_stream(buffer, stream_of(stream)));
}

void resize_storage(const c10::Storage &storage, size_t size) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    OnDevice on(storage.device());
    c10::DataPtr resized = device_allocator()->allocate(size);
    auto kept = static_cast<int64_t>(std::min(size, storage.nbytes()));
    if (cairn_buffer *old = buffer_of(storage.data_ptr()); old && kept > 0) {
        cairn_tensor to = bytes_of(buffer_of(resized), 0, kept);
        cairn_tensor from = bytes_of(old, 0, kept);
        without_gil([&] { check(cairn_copy(current_stream(), &to, &from)); });
        check(cairn_buffer_record_stream(old, current_stream()));
    } else if (kept > 0) {
        copy_bytes(resized.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
}

std::optional<cairn_dtype> to_cairn(at::ScalarType type) {
    for (size_t dtype = kDtypes.size(); dtype-- > 0;)
        if (kDtypes[dtype] == type)
            return static_cast<cairn_dtype>(dtype);
    return std::nullopt;
}

at::ScalarType to_torch(cairn_dtype dtype) {
    return kDtypes[dtype];
}

bool describe_layout(const at::Tensor &tensor, cairn_tensor &view) {
    std::optional<cairn_dtype> dtype = to_cairn(tensor.scalar_type());
    if (!dtype || tensor.is_neg() || !tensor.unsafeGetTensorImpl()->unsafe_storage())
        return false;
    at::IntArrayRef sizes = tensor.sizes();
    if (sizes.size() > CAIRN_MAX_RANK)
        return false;
    view.dtype = *dtype;
    view.rank = static_cast<int>(sizes.size());
    view.offset = tensor.storage_offset();
    at::IntArrayRef strides = tensor.strides();
    for (int axis = 0; axis < view.rank; axis++) {
        view.shape[axis] = sizes[axis];
        view.strides[axis] = strides[axis];
    }
    return true;
}

bool describe(const at::Tensor &tensor, cairn_tensor &view) {
    if (!describe_layout(tensor, view))
        return false;
    auto [buffer, start] = place_of(tensor.storage());
    view.buffer = buffer;
    if (start == 0)
        return buffer != nullptr;
    view.offset += start / tensor.element_size();
    return start % tensor.element_size() == 0;
}

std::pair<cairn_buffer *, int64_t> place_of(const c10::Storage &storage) {
    cairn_buffer *buffer = buffer_of(storage.data_ptr());
    if (buffer || storage.device_type() != kType)
        return {buffer, 0};
    buffer = cairn_buffer_at(storage.data());
    const auto *start = static_cast<const char *>(cairn_buffer_address(buffer));
    return {buffer, buffer ? static_cast<const char *>(storage.data()) - start : 0};
}

cairn_operand whole_operand(cairn_buffer *buffer, cairn_access access) {
    return {bytes_of(buffer, 0, static_cast<int64_t>(cairn_buffer_size(buffer))), access};
}

std::optional<cairn_operand> operand_of(const at::Tensor &tensor, cairn_access access) {
    cairn_operand operand = {{}, access};
    if (describe(tensor, operand.tensor))
        return operand;
    auto [buffer, start] = place_of(tensor.storage());
    if (!buffer)
        return std::nullopt;
    size_t size =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    operand.tensor = bytes_of(buffer, start + tensor.storage_offset() * tensor.element_size(),
                              static_cast<int64_t>(size));
    if (access == CAIRN_WRITE && !tensor.is_non_overlapping_and_dense())
        operand.access = CAIRN_READ_WRITE;
    return operand;
}

at::Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType type) {
    return at::detail::empty_generic(sizes, device_allocator(), kDeviceKeys, type, std::nullopt);
}

at::Tensor new_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) {
    // Most results are row-major, and need few of PyTorch's checks.
    int64_t expected = 1;
    bool is_row_major = strides.size() == sizes.size();
    for (size_t axis = sizes.size(); is_row_major && axis-- > 0;)
        is_row_major = strides[axis] == expected && sizes[axis] > 0 &&
                       !__builtin_mul_overflow(expected, sizes[axis], &expected);
    size_t bytes = 0;
    if (is_row_major && !__builtin_mul_overflow(expected, c10::elementSize(type), &bytes)) {
        auto storage = c10::make_intrusive<c10::StorageImpl>(
            c10::StorageImpl::use_byte_size_t(), bytes, device_allocator()->allocate(bytes),
            device_allocator(), true);
        at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
            std::move(storage), kDeviceKeys, c10::scalarTypeToTypeMeta(type));
        tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
        return tensor;
    }
    return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kDeviceKeys, type);
}

at::Tensor view_on(const c10::Storage &storage, const at::Tensor &model) {
    c10::DispatchKeySet keys(c10::computeDispatchKey({}, {}, storage.device()));
    auto tensor =
        at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, model.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                        model.storage_offset());
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
}

} // namespace npu
