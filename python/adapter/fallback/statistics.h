// The record of host calls: how often each op was one, for how long, and why.
#pragma once

#include "adapter.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu {

// While it lasts, this thread's host calls are for `reason`, and not for lack of a native kernel.
class HostCallReason {
public:
    explicit HostCallReason(const char *reason);
    HostCallReason(const HostCallReason &) = delete;
    HostCallReason &operator=(const HostCallReason &) = delete;
    ~HostCallReason();

    static const char *current();

private:
    const char *previous_;
};

// Why Cairn cannot express one of these arguments: "dtype" or "layout". Otherwise `fallback`.
const char *reason_among(c10::ArrayRef<c10::IValue> arguments, const char *fallback);

// Runs the op's CPU kernel, and records the call even if it fails.
void run_recorded(const c10::OperatorHandle &op, torch::jit::Stack &stack, const char *reason,
                  bool is_serial);

// For each op and reason, the calls and their seconds.
using HostCallTotals = std::map<std::string, std::map<std::string, std::pair<int64_t, double>>>;

HostCallTotals host_call_totals();

} // namespace npu
