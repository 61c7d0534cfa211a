#include "device/device.h"

#include "device/errors.h"

#include <utility>

namespace npu {

namespace {

thread_local c10::DeviceIndex current_index;

} // namespace

c10::Device device() {
    return {kType, current_index};
}

c10::DeviceIndex device_count() {
    int count = 0;
    check(cairn_device_count(&count));
    return static_cast<c10::DeviceIndex>(count);
}

c10::DeviceIndex check_device(c10::Device given) {
    TORCH_CHECK(given.type() == kType, "Expected an npu device, but got ", given);
    c10::DeviceIndex index = given.has_index() ? given.index() : current_index;
    check(cairn_check_device(index));
    return index;
}

void refuse_two_devices(c10::Device first, c10::Device second, const std::string &note) {
    TORCH_CHECK(false,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                first, " and ", second, "!", note);
}

OnDevice::OnDevice(std::optional<c10::Device> wanted) {
    if (wanted && wanted->type() == kType)
        previous_ = std::exchange(current_index, check_device(*wanted));
}

OnDevice::~OnDevice() {
    if (previous_ >= 0)
        current_index = previous_;
}

std::optional<c10::Device> device_among(c10::ArrayRef<c10::IValue> arguments) {
    if (device_count() == 1)
        return std::nullopt;
    for (const c10::IValue &value : arguments) {
        std::optional<c10::Device> found;
        if (value.isTensor() && value.toTensor().defined())
            found = value.toTensor().device();
        else if (value.isDevice())
            found = value.toDevice();
        else if (value.isList())
            found = device_among(value.toListRef());
        if (found && found->type() == kType)
            return found;
    }
    return std::nullopt;
}

c10::DeviceIndex exchange_device_index(c10::DeviceIndex index) noexcept {
    return std::exchange(current_index, index);
}

} // namespace npu
