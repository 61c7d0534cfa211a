#include "fallback/fallback.h"

#include "fallback/host_call.h"
#include "fallback/widening.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu {

void register_host_calls(torch::Library &library, torch::Library &fallback) {
    fallback.fallback(torch::CppFunction::makeFromBoxedFunction<&host_call>());
    // These have a default kernel, so the fallback never sees them. On this device that kernel
    // fails, is slow or cannot be captured.
    for (const char *name : {"mode.values", "_linalg_check_errors"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&widen_or_host_call>());
}

} // namespace npu
