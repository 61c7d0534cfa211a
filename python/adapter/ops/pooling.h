#pragma once

#include "adapter.h"

namespace npu {

// Lets max pooling leave out its indices when no gradient will need them.
void register_max_pooling(torch::Library &autograd);

} // namespace npu
