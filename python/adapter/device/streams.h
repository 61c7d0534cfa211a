// PyTorch's stream ids, and the Cairn streams behind them.
#pragma once

#include "adapter.h"

namespace npu {

cairn_stream *current_stream();
// The current stream if it is being captured, and otherwise null. It never starts the runtime.
cairn_stream *capturing_stream();
cairn_stream *stream_of(const c10::Stream &stream);

// A new id. Cairn's streams are pooled, as PyTorch never says when it is done with one.
c10::Stream new_stream(c10::DeviceIndex index);

c10::Stream current_stream_of(c10::DeviceIndex index);
void set_current_stream(c10::Stream stream);

// Calls `begin` with the Cairn stream that is to capture the current stream's work.
void begin_capture(c10::function_ref<cairn_status(cairn_stream *)> begin);

// Destroys the streams that were made for a capture, once it has ended or been abandoned.
void finish_capture();

// The stream joins the capture if the event was recorded in one.
void wait_for_event(const c10::Stream &stream, cairn_event *event);

} // namespace npu
