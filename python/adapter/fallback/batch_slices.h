// Host calls that treat each item of a batch, or each tensor of a list, by itself.
#pragma once

#include "adapter.h"

namespace npu {

// One of the ways in slices.h.
bool run_batch_slices(const c10::OperatorHandle &op, torch::jit::Stack &stack);

} // namespace npu
