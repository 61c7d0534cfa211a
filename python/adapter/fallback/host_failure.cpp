// An exception does not say whether anything was written, and a copy or checksum at each call would
// make a small update cost as much as its whole tensor. So this looks only after a failure.
#include "fallback/host_failure.h"

#include "device/storage.h"
#include "fallback/cpu_kernels.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <array>
#include <span>

namespace npu {
namespace {

// Read as numbers, these bytes are a large positive one and a modest negative one. Whatever a
// kernel stores, adds or clamps, it changes at least one of them.
constexpr std::array<uint8_t, 2> kCanaries = {0x7B, 0xC5};

std::span<uint8_t> bytes_spanned(const c10::Storage &storage, const at::Tensor &layout) {
    auto *start = static_cast<uint8_t *>(storage.mutable_data());
    size_t size =
        at::detail::computeStorageNbytes(layout.sizes(), layout.strides(), layout.itemsize());
    return {size > 0 ? start + layout.storage_offset() * layout.itemsize() : start, size};
}

// Runs the kernel again, with each storage that it may write replaced by one full of `canary`. If
// it then succeeds, it had rejected the old contents, which counts as having written nothing.
void find_writes(const c10::OperatorHandle &op, torch::jit::Stack stack, const Aliases &aliases,
                 uint8_t canary, std::vector<bool> &written) {
    std::unordered_map<const c10::StorageImpl *, c10::Storage> storages;
    std::unordered_map<const c10::TensorImpl *, at::Tensor> stand_ins;
    for (const Alias &alias : aliases.all()) {
        if (!(aliases.storage_access(alias.device) & CAIRN_WRITE))
            continue;
        c10::Storage &storage = storages[alias.device.storage().unsafeGetStorageImpl()];
        if (!storage)
            storage = c10::Storage(c10::Storage::use_byte_size_t(),
                                   static_cast<int64_t>(alias.device.storage().nbytes()),
                                   c10::GetCPUAllocator(), true);
        std::ranges::fill(bytes_spanned(storage, alias.device), canary);
        stand_ins[alias.host.unsafeGetTensorImpl()] = view_on(storage, alias.device);
    }
    for (c10::IValue &argument : stack)
        argument = map_tensors(argument, [&](const at::Tensor &tensor) {
            auto found = stand_ins.find(tensor.unsafeGetTensorImpl());
            return found == stand_ins.end() ? tensor : found->second;
        });
    try {
        NoWarnings quiet;
        call_kernel(op, c10::DispatchKey::CPU, stack);
    } catch (const std::exception &) {
        for (size_t i = 0; i < written.size(); i++) {
            const Alias &alias = aliases.all()[i];
            const c10::Storage &storage = storages[alias.device.storage().unsafeGetStorageImpl()];
            if (alias.access & CAIRN_WRITE)
                written[i] = written[i] || !std::ranges::all_of(
                                               bytes_spanned(storage, alias.device),
                                               [canary](uint8_t byte) { return byte == canary; });
        }
    }
}

} // namespace

std::vector<bool> written_before_failure(const c10::OperatorHandle &op,
                                         const torch::jit::Stack &arguments,
                                         const Aliases &aliases) {
    std::vector<bool> written(aliases.all().size());
    if (is_pytorchs(op)) {
        for (uint8_t canary : kCanaries)
            find_writes(op, arguments, aliases, canary, written);
    } else { // a custom op may have side effects, so it cannot run twice
        for (size_t i = 0; i < written.size(); i++)
            written[i] = aliases.all()[i].host._version() > 0;
    }
    return written;
}

} // namespace npu
