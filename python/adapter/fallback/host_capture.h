// Host calls under capture.
#pragma once

namespace npu {

// Adds the op to the current stream's capture, and gives tensors that each replay fills in.
void capture_host_call(const c10::OperatorHandle &op, torch::jit::Stack &stack, bool is_serial);

// Whether this thread's trace is for a model file, which can hold nothing that runs on the host.
bool is_exporting();
void set_exporting(bool is_on);

} // namespace npu
