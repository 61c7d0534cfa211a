#include "fallback/statistics.h"

#include "device/storage.h"
#include "fallback/cpu_kernels.h"

#include <c10/util/ScopeExit.h>

#include <mutex>

namespace npu {
namespace {

constexpr const char *kNoNativeKernel = "no native kernel";

thread_local const char *reason_in_force = kNoNativeKernel;
std::mutex totals_lock;
HostCallTotals totals_so_far;

} // namespace

HostCallReason::HostCallReason(const char *reason)
    : previous_(std::exchange(reason_in_force, reason)) {}

HostCallReason::~HostCallReason() {
    reason_in_force = previous_;
}

const char *HostCallReason::current() {
    return reason_in_force;
}

const char *reason_among(c10::ArrayRef<c10::IValue> arguments, const char *fallback) {
    const char *reason = fallback;
    for (const c10::IValue &argument : arguments) {
        if (argument.isList())
            reason = reason_among(argument.toListRef(), reason);
        if (!argument.isTensor() || !argument.toTensor().is_privateuseone())
            continue;
        cairn_tensor view;
        if (!to_cairn(argument.toTensor().scalar_type()))
            return "dtype";
        if (!describe(argument.toTensor(), view))
            reason = "layout";
    }
    return reason;
}

void run_recorded(const c10::OperatorHandle &op, torch::jit::Stack &stack, const char *reason,
                  bool is_serial) {
    auto start = std::chrono::steady_clock::now();
    auto record = c10::make_scope_exit([&] {
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        std::lock_guard<std::mutex> guard(totals_lock);
        auto &[calls, seconds] = totals_so_far[op.schema().name()][reason];
        calls++;
        seconds += taken.count();
    });
    if (is_serial)
        on_one_thread([&] { call_kernel(op, c10::DispatchKey::CPU, stack); });
    else
        call_kernel(op, c10::DispatchKey::CPU, stack);
}

HostCallTotals host_call_totals() {
    std::lock_guard<std::mutex> guard(totals_lock);
    return totals_so_far;
}

} // namespace npu
