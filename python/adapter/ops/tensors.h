// The ops that every device must bring: making, viewing, resizing and copying tensors.
#pragma once

#include "adapter.h"

namespace npu {

void register_tensors(torch::Library &library);

} // namespace npu
