// The threads of PyTorch's autograd engine, of which each device has one.
#pragma once

#include "adapter.h"

namespace npu {

// For a device that is registered after the first backward pass.
void add_missing_autograd_threads();
// Waits, for a few seconds at most, until autograd's device threads have no more need of Python.
void wait_for_autograd();

} // namespace npu
