// Ops with no native kernel: PyTorch's CPU kernel runs on aliases of the device's memory.
#pragma once

#include "adapter.h"

namespace npu {

// Runs the op with PyTorch's CPU kernel, on aliases of the device's memory.
void host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack);
void copy_on_host(const at::Tensor &to, const at::Tensor &from);

} // namespace npu
