// Dtypes that CUDA's kernel for an op takes and the CPU's does not, or sums badly. The op runs on
// wider copies of its arguments, and its results are rounded back. tests/conformance checks the
// table against PyTorch's own record of each op's dtypes.
#pragma once

#include "adapter.h"

namespace npu {

// A host call, in a wider dtype if accelerators take this one and the CPU kernel does not.
void widen_or_host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack);

// Call this last: it skips the overloads that already have an npu kernel.
void register_widening(torch::Library &library, torch::Library &autograd);

} // namespace npu
