#include "fallback/fallback.h"

#include "fallback/host_call.h"
#include "fallback/widening.h"

#include <ATen/TracerMode.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace npu {

namespace {

// torch.jit.trace passes over this op, and records the _convolution that PyTorch's kernel calls.
void convolve(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    if (at::tracer::impl::is_dispatch_enabled())
        op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    else
        widen_or_host_call(op, stack);
}

} // namespace

void register_host_calls(torch::Library &library, torch::Library &fallback) {
    fallback.fallback(torch::CppFunction::makeFromBoxedFunction<&host_call>());
    library.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&convolve>());
    // These have a default kernel, so the fallback never sees them. On this device that kernel
    // fails, is slow or cannot be captured; the losses' warns about resizing its own output.
    for (const char *name : {"_convolution", "convolution_backward", "native_group_norm",
                             "mode.values", "_linalg_check_errors", "mse_loss", "smooth_l1_loss"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&widen_or_host_call>());
}

} // namespace npu
