// What every file of the adapter uses: PyTorch's core types, Cairn's API and the device type.
// Each folder uses only those before it: device, fallback, ops, compile, triton, distributed.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <cairn/cairn.h>
#include <cairn/private.h>
#include <torch/library.h>

#include <chrono>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace npu {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

} // namespace npu
