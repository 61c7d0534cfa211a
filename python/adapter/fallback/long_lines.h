// Scans and scatters along a single line that is larger than the budget.
#pragma once

#include "adapter.h"

namespace npu {

// One of the ways in slices.h.
bool run_along_a_long_line(const c10::OperatorHandle &op, torch::jit::Stack &stack);

} // namespace npu
