// What PyTorch's own profilers ask of the device. The older one takes its times from a pair of
// events round each op, and torch.profiler from Kineto.
#pragma once

#include "adapter.h"

namespace npu {

void register_profiler();

// Tells a profile of memory that a device has just allocated or freed. An index of -1 is no device.
void report_memory(void *address, int64_t change, int index);

} // namespace npu
