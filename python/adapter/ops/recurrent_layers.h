// The ops behind nn.LSTM, nn.GRU and nn.RNN. They go under autograd's key too, since each layer is
// one node of its graph. What they cannot take goes to PyTorch's own loop over cells.
#pragma once

#include "adapter.h"

namespace npu {

void register_recurrent_layers(torch::Library &library);

} // namespace npu
