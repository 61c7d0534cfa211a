// The native programs behind torch_npu's quantised ops.
#pragma once

#include "adapter.h"

namespace npu {

void register_int8_ops(torch::Library &library);

} // namespace npu
