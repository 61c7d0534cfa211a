// Gives the device's kernels to torch.profiler, as a plugin of Kineto.
#pragma once

namespace npu {

void register_kineto_plugin();

} // namespace npu
