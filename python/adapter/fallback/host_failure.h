// Telling a CPU kernel that refused its arguments from one that failed half way.
#pragma once

#include "fallback/cpu_kernels.h"

namespace npu {

// The kernel has just thrown, on `arguments`, in which `aliases` stood for the device's tensors.
// Says of each of those whether it was written first.
std::vector<bool> written_before_failure(const c10::OperatorHandle &op,
                                         const torch::jit::Stack &arguments,
                                         const Aliases &aliases);

} // namespace npu
