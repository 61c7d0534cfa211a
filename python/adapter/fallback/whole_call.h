// One run of a CPU kernel, on aliases of the device's memory. All its operands are in RAM at once.
#pragma once

#include "adapter.h"

namespace npu {

// For a call that is one slice of a larger one.
struct KernelOptions {
    bool is_serial = false;
    std::optional<at::Generator> generator; // the CPU's, to draw on from; not under capture
};

// Runs the op now, or adds it to the current stream's capture.
void run_whole(const c10::OperatorHandle &op, torch::jit::Stack &stack,
               const KernelOptions &options = {});

// Either side may be on the CPU.
void copy_whole(const at::Tensor &to, const at::Tensor &from);

} // namespace npu
