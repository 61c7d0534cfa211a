// The Cairn stream that stands for one of PyTorch's for good.
#pragma once

#include "adapter.h"

namespace npu {

// As stream_of, but the same during a capture as before and after it.
cairn_stream *lasting_stream_of(const c10::Stream &stream);

} // namespace npu
