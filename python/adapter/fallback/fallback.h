// The CPU fallback: it makes a host call of every op that has no native kernel.
#pragma once

#include "adapter.h"

namespace npu {

void register_host_calls(torch::Library &library, torch::Library &fallback);

} // namespace npu
