// The dispatcher's kernels for native ops: each runs a handler, and falls back if that declines.
#pragma once

#include "adapter.h"

namespace npu {

void register_native_ops(torch::Library &library);

} // namespace npu
