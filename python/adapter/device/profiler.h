// Device times for PyTorch's own profiler, which it takes from a pair of events round each op.
#pragma once

#include "adapter.h"

namespace npu {

void register_profiler();

} // namespace npu
