// Host calls that need all of a large tensor, but only select or count. Plain ops, which are tiled,
// and host calls on small tensors give exactly the same result.
#pragma once

#include "adapter.h"

namespace npu {

// One of the ways in slices.h. It takes only calls that would not fit the budget.
bool run_rewritten(const c10::OperatorHandle &op, torch::jit::Stack &stack);

} // namespace npu
