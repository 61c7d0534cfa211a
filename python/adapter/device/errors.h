// Cairn's statuses as PyTorch's exceptions.
#pragma once

#include "adapter.h"

namespace npu {

// `status` must come from this thread's latest call to Cairn.
cairn_reason reason_for(cairn_status status);

// Throws the exception that matches such a status.
[[noreturn]] void raise(cairn_status status);

inline void check(cairn_status status) {
    if (status != CAIRN_OK)
        raise(status);
}

// Raises a RuntimeError for a call that would have been allowed outside a graph capture.
[[noreturn]] void refuse_under_capture(const std::string &message);

// Passes on the answer to "is this stream capturing?". Code outside the adapter, such as PyTorch's
// optimisers, asks that before it raises a refusal of its own.
bool report_capture(bool is_capturing);

// How often this thread has been refused under capture, or told by `report_capture` that it is in
// one. If this grew while a function failed under capture, the function may still work eagerly.
uint64_t capture_report_count();

// The refusals alone.
uint64_t capture_refusal_count();

} // namespace npu
