#include "fallback/host_call.h"

#include "device/device.h"
#include "device/sanitizer.h"
#include "device/storage.h"
#include "fallback/batch_slices.h"
#include "fallback/cpu_kernels.h"
#include "fallback/long_lines.h"
#include "fallback/pointwise_slices.h"
#include "fallback/rewrites.h"
#include "fallback/slices.h"
#include "fallback/statistics.h"
#include "fallback/whole_call.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

namespace npu {
namespace {

// The plain ops that move slices about are nothing to autograd, autocast or torch.jit.trace.
constexpr c10::DispatchKeySet kWatchers = c10::autocast_dispatch_keyset |
                                          c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::DispatchKeySet(c10::DispatchKey::Tracer);

// A view must be of the tensor that was given, and not of a slice or a copy.
bool returns_a_view(const c10::OperatorHandle &op) {
    return std::ranges::any_of(op.schema().returns(), [](const c10::Argument &result) {
        return result.alias_info() && !result.alias_info()->isWrite();
    });
}

// A card queues one of PyTorch's ops like any other, unless the host needs something from it.
bool would_wait_on_a_card(const c10::OperatorHandle &op, c10::ArrayRef<c10::IValue> arguments) {
    auto is_on_host = [](const c10::IValue &argument) {
        return argument.isTensor() && argument.toTensor().defined() &&
               argument.toTensor().is_cpu() && argument.toTensor().dim() > 0;
    };
    return !is_pytorchs(op) || op.hasTag(at::Tag::dynamic_output_shape) ||
           op.hasTag(at::Tag::data_dependent_output) || std::ranges::any_of(arguments, is_on_host);
}

void run_under_budget(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
    c10::impl::ExcludeDispatchKeyGuard unwatched(kWatchers);
    torch::jit::Stack own = torch::jit::pop(stack, op.schema().arguments().size());
    for (size_t i = 0; i < own.size(); i++)
        for (const at::Tensor &tensor : tensors_in(own[i]))
            check_beside_npu(op, op.schema().arguments()[i], tensor);
    if (!run_pointwise_slices(op, own) && !run_batch_slices(op, own) &&
        !run_along_a_long_line(op, own) && !run_rewritten(op, own))
        run_compacted(op, own);
    stack.insert(stack.end(), own.begin(), own.end());
}

// Halves the axis that spans the most device memory, until both sides fit.
void copy_in_halves(const at::Tensor &to, const at::Tensor &from) {
    if (fits_budget({to, from}) || to.numel() == 1)
        return copy_whole(to, from);
    int64_t axis = 0;
    int64_t widest = -1;
    for (int64_t own = 0; own < to.dim(); own++) {
        int64_t span = 0;
        for (const at::Tensor *side : {&to, &from})
            if (!side->is_cpu())
                span += (side->size(own) - 1) * side->stride(own) * side->element_size();
        if (to.size(own) > 1 && span > widest) {
            axis = own;
            widest = span;
        }
    }
    int64_t half = to.size(axis) / 2;
    int64_t rest = to.size(axis) - half;
    copy_in_halves(slice_of(to, axis, 0, half), slice_of(from, axis, 0, half));
    copy_in_halves(slice_of(to, axis, half, rest), slice_of(from, axis, half, rest));
}

} // namespace

void host_call(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, op.schema().arguments().size());
    OnDevice on(device_among(arguments));
    SanitizerScope scope(op.schema().name().c_str());
    if (scope)
        scope->is_async |= !would_wait_on_a_card(op, arguments);
    if (has_budget() && is_pytorchs(op) && !returns_a_view(op) && is_large(op, arguments))
        run_under_budget(op, *stack);
    else
        run_whole(op, *stack);
}

void copy_on_host(const at::Tensor &to, const at::Tensor &from) {
    bool is_expressible = to_cairn(to.scalar_type()) && to_cairn(from.scalar_type());
    HostCallReason reason(is_expressible ? "layout" : "dtype");
    SanitizerScope scope;
    if (scope)
        scope->is_async |= !to.is_cpu() && !from.is_cpu();
    if (!has_budget() || fits_budget({to, from}))
        return copy_whole(to, from);
    c10::impl::ExcludeDispatchKeyGuard unwatched(kWatchers);
    at::assert_no_internal_overlap(to);
    copy_in_halves(to, from.expand(to.sizes()));
}

} // namespace npu
