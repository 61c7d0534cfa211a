// Host calls under capture.
#pragma once

namespace npu {

// Adds the op to the current stream's capture, and gives tensors that each replay fills in.
void capture_host_call(const c10::OperatorHandle &op, torch::jit::Stack &stack, bool is_serial);

} // namespace npu
