// What `optimize` tells convolutions.
#pragma once

namespace npu {

// For this thread's calls from now on. Returns the previous setting.
bool allow_winograd(bool allowed);

} // namespace npu
