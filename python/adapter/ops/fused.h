// The native programs behind torch_npu's fused ops, which add their gradients in Python.
#pragma once

#include "adapter.h"

namespace npu {

void register_fused_ops(torch::Library &library);

} // namespace npu
