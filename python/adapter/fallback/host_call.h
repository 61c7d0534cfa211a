// Ops with no native kernel: PyTorch's CPU kernel runs on aliases of the device's memory.
#pragma once

#include "adapter.h"

namespace npu {

// Runs the op with PyTorch's CPU kernel: in slices, if it is too large for the RAM budget and that
// keeps its bits.
void host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack);

// The same for a copy, either side of which may be on the CPU.
void copy_on_host(const at::Tensor &to, const at::Tensor &from);

} // namespace npu
