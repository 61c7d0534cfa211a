// LSTM and GRU cells. PyTorch expects an accelerator to bring these, and has no CPU kernel for
// them. They are written in plain ops, which autograd follows, so their workspace result is empty.
#pragma once

#include "adapter.h"

namespace npu {

void register_recurrent_cells(torch::Library &library);

} // namespace npu
