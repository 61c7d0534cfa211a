// Calling PyTorch's CPU kernels: what host calls share, whether they run at once or are captured.
#pragma once

#include "adapter.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu {

// A tensor laid out like `model`, on another storage.
at::Tensor view_on(const c10::Storage &storage, const at::Tensor &model);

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

// `arguments` points to all of the op's.
cairn_access access_of(const c10::OperatorHandle &op, const c10::IValue *arguments, size_t i);

// Raises unless an argument that is not on the device may stay where it is.
void check_beside_npu(const c10::OperatorHandle &op, const c10::Argument &argument,
                      const at::Tensor &tensor);

// Whether the argument is a generator, given or left out.
bool is_generator(const c10::IValue &value, const c10::Argument &argument);

// One int64 from the npu generator. It seeds a CPU one, so the process's own is left alone.
at::Tensor draw_seed(const c10::IValue &generator);

// Runs the op's kernel for `key`, below autograd and autocast.
void call_kernel(const c10::OperatorHandle &op, c10::DispatchKey key, torch::jit::Stack &stack);

const c10::OperatorHandle &copy_op();

void count_host_call(const c10::OperatorHandle &op);

} // namespace npu
