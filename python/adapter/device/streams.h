// PyTorch's stream ids, and the Cairn streams behind them.
#pragma once

#include "adapter.h"

namespace npu {

// A new id. Cairn's streams are pooled, as PyTorch never says when it is done with one.
c10::Stream new_stream(c10::DeviceIndex index);

c10::Stream current_stream_of(c10::DeviceIndex index);
void set_current_stream(c10::Stream stream);

// Calls `begin` with the Cairn stream that is to capture the current stream's work.
void begin_capture(c10::function_ref<cairn_status(cairn_stream *)> begin);

// After a graph has ended or abandoned a capture.
void finish_capture();

// The stream joins the capture if the event was recorded in one.
void wait_for_event(const c10::Stream &stream, cairn_event *event);

} // namespace npu
