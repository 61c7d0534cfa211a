// The device, its streams and its events, behind PyTorch's interfaces.
#pragma once

#include "adapter.h"

namespace npu {

// Waits for a device's collectives, and gives any failure of theirs that is not yet reported.
using CollectiveWaiter = std::exception_ptr (*)(c10::DeviceIndex index);

// Synchronizing a device calls `wait_for_collectives` first.
void register_device(CollectiveWaiter wait_for_collectives);

} // namespace npu
