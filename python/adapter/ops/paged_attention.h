// The native op behind torch_npu's attention for serving.
#pragma once

#include "adapter.h"

namespace npu {

void register_paged_attention(torch::Library &library);

} // namespace npu
