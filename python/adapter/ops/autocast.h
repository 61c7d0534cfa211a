// torch.autocast("npu"), with the lists of ops that CUDA's has.
#pragma once

#include "adapter.h"

namespace npu {

void register_autocast(torch::Library &library, torch::Library &fallback);

} // namespace npu
