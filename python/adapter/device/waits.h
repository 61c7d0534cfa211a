// Blocking calls that release the GIL, and that Ctrl-C can interrupt.
#pragma once

#include "device/errors.h"

namespace npu {

// Runs `call` with the GIL released. Use it for anything that may wait for queued work, launches
// and allocations included: a replayed op that is written in Python needs the GIL to finish.
void without_gil(c10::function_ref<void()> call);

// The same for a call that waits, which Ctrl-C may interrupt. CAIRN_INTERRUPTED must reach `raise`.
cairn_status status_of_wait(c10::function_ref<cairn_status()> call);

inline void wait_for(c10::function_ref<cairn_status()> call) {
    check(status_of_wait(call));
}

// Polls `is_over`, which takes a timeout, until it gives true or Ctrl-C comes.
void wait_until(c10::function_ref<bool(std::chrono::milliseconds)> is_over);

// Waits for the graph's replays, unless Python is ending: after Ctrl-C there may be hours of them.
void destroy_graph(cairn_graph *graph);

} // namespace npu
