// Calling PyTorch's CPU kernels: what host calls share, whether they run at once or are captured.
#pragma once

#include "adapter.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>
#include <vector>

namespace npu {

// Applies `change` to each defined tensor in a value, which may be a list.
template <class Change>
c10::IValue map_tensors(const c10::IValue &value, const Change &change) {
    if (value.isTensor())
        return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList())
        return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const c10::IValue &element : value.toListRef())
        changed.push_back(map_tensors(element, change));
    return changed;
}

// One of an op's npu tensors, and what stands for it in a CPU kernel's arguments.
struct Alias {
    at::Tensor device, host;
    int access = 0;
};

// Each tensor once, and each storage once, so that the kernel sees the overlaps that there are.
class Aliases {
public:
    // `stand_in` is called for a storage that is new.
    const at::Tensor &add(const at::Tensor &tensor, int access,
                          c10::function_ref<c10::Storage(const c10::Storage &)> stand_in);

    const std::vector<Alias> &all() const { return tensors_; }

    // The combined access of all the tensors that share this one's storage.
    int storage_access(const at::Tensor &tensor) const;

    // An output that shares its storage with an input may be read too.
    std::optional<cairn_operand> operand_for(const Alias &alias) const;

    // From a CPU alias back to the device's tensor or storage. Undefined if it is not an alias.
    at::Tensor find_device_tensor(const at::Tensor &host) const;
    c10::Storage find_device_storage(const c10::Storage &host) const;

private:
    struct SharedStorage {
        c10::Storage device, host;
        int access = 0;
    };

    std::vector<Alias> tensors_;
    std::vector<SharedStorage> storages_;
    // From either side's tensor or storage to its place in those lists.
    std::unordered_map<const void *, size_t> places_;
};

// PyTorch's own ops have no side effects, so they may be run on made-up data.
inline bool is_pytorchs(const c10::OperatorHandle &op) {
    return op.schema().name().starts_with("aten::");
}

// Drops this thread's warnings while it lasts.
class NoWarnings final : c10::WarningHandler {
    void process(const c10::Warning &) override {}
    c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// How the op accesses argument `i`. `arguments` points to the first of all its arguments.
cairn_access access_of(const c10::OperatorHandle &op, const c10::IValue *arguments, size_t i);

// Raises unless an argument that is not on the device may stay where it is.
void check_beside_npu(const c10::OperatorHandle &op, const c10::Argument &argument,
                      const at::Tensor &tensor);

// Whether the argument is a generator, given or left out.
bool is_generator(const c10::IValue &value, const c10::Argument &argument);

// One int64 from the npu generator. It seeds a CPU one, so the process's own is left alone.
at::Tensor draw_seed(const c10::IValue &generator);

// Runs the op's kernel for `key`, below autograd, autocast and torch.jit.trace.
void call_kernel(const c10::OperatorHandle &op, c10::DispatchKey key, torch::jit::Stack &stack);

// Runs `work` on this thread, and keeps the CPU kernels that it calls from sharing theirs out.
void on_one_thread(c10::function_ref<void()> work);

const c10::OperatorHandle &copy_op();

} // namespace npu
