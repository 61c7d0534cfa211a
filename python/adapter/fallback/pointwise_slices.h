// Pointwise host calls in slices, with the bits and strides of one whole call.
#pragma once

#include "adapter.h"

namespace npu {

// One of the ways in slices.h.
bool run_pointwise_slices(const c10::OperatorHandle &op, torch::jit::Stack &stack);

} // namespace npu
