// The thread's current device.
#pragma once

#include "adapter.h"

namespace npu {

// This thread's current device. Streams, new tensors and the default generator are that one's.
c10::Device device();
c10::DeviceIndex device_count();

// A guard that makes a device current. It does nothing for a device that is not an npu.
class OnDevice {
public:
    explicit OnDevice(std::optional<c10::Device> wanted);
    OnDevice(const OnDevice &) = delete;
    OnDevice &operator=(const OnDevice &) = delete;
    ~OnDevice();

private:
    c10::DeviceIndex previous_ = -1; // if it changed nothing
};

// The first npu device among an op's arguments. Empty too if the process has only one device.
std::optional<c10::Device> device_among(c10::ArrayRef<c10::IValue> arguments);

// Raises unless it is a valid npu device. Gives its index, or the current one if it has none.
c10::DeviceIndex check_device(c10::Device given);

[[noreturn]] void refuse_two_devices(c10::Device first, c10::Device second,
                                     const std::string &note = "");

// Makes a device current, and gives the previous one. The index is not checked.
c10::DeviceIndex exchange_device_index(c10::DeviceIndex index) noexcept;

} // namespace npu
