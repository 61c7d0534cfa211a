// The ops of quantised weights, in the `cairn` namespace.
#pragma once

#include "adapter.h"

namespace npu {

void register_quantized_ops(torch::Library &library);

} // namespace npu
