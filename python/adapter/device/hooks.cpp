// The device, its streams and its events, behind PyTorch's interfaces.
#include "streams.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace npu {

namespace {

thread_local c10::DeviceIndex current_index;

// PyTorch asks where nothing may be thrown. A bad setting is reported at the device's first use.
c10::DeviceIndex count_or_none() noexcept {
    int count = 0;
    cairn_device_count(&count);
    return static_cast<c10::DeviceIndex>(count);
}

cairn_event *as_event(void *event) {
    return static_cast<cairn_event *>(event);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return kType; }
    c10::DeviceIndex deviceCount() const noexcept override { return count_or_none(); }
    c10::Device getDevice() const override { return device(); }
    void setDevice(c10::Device given) const override { current_index = check_device(given); }

    void uncheckedSetDevice(c10::Device given) const noexcept override {
        if (given.has_index() && given.index() < CAIRN_MAX_DEVICES)
            current_index = given.index();
    }

    c10::Device exchangeDevice(c10::Device given) const override {
        return {kType, std::exchange(current_index, check_device(given))};
    }

    c10::Stream getStream(c10::Device given) const override {
        return current_stream_of(check_device(given));
    }

    c10::Stream getDefaultStream(c10::Device given) const override {
        return c10::Stream(c10::Stream::DEFAULT, {kType, check_device(given)});
    }

    c10::Stream getNewStream(c10::Device given, int) const override {
        return new_stream(check_device(given));
    }

    c10::Stream getStreamFromGlobalPool(c10::Device given, bool) const override {
        return getNewStream(given, 0);
    }

    c10::Stream exchangeStream(c10::Stream stream) const override {
        c10::Stream previous = getStream(stream.device());
        set_current_stream(stream);
        return previous;
    }

    void *getStreamNativeHandle(const c10::Stream stream) const override {
        return stream_of(stream);
    }

    bool queryStream(const c10::Stream &stream) const override {
        bool idle = false;
        check(cairn_stream_query(stream_of(stream), &idle));
        return idle;
    }

    // It overrides nothing in PyTorch 2.11.
    bool isStreamCapturing(const c10::Stream &stream) const { // NOLINT(*-override)
        return cairn_stream_is_capturing(stream_of(stream));
    }

    void synchronizeStream(const c10::Stream &stream) const override {
        cairn_stream *own = stream_of(stream);
        wait_for([own] { return cairn_stream_synchronize(own); });
    }

    void synchronizeDevice(const c10::DeviceIndex index) const override {
        c10::DeviceIndex own = check_device({kType, index});
        std::exception_ptr failure = wait_for_collectives(own);
        wait_for([own] { return cairn_device_synchronize(own); });
        if (failure)
            std::rethrow_exception(failure);
    }

    void record(void **event, const c10::Stream &stream, const c10::DeviceIndex,
                const c10::EventFlag flag) const override {
        cairn_event *own = as_event(*event);
        if (!own)
            check(cairn_event_create(flag == c10::EventFlag::BACKEND_DEFAULT, &own));
        *event = own;
        cairn_stream *on = stream_of(stream);
        wait_for([&] { return cairn_event_record(own, on); });
    }

    void block(void *event, const c10::Stream &stream) const override {
        if (event)
            wait_for_event(stream, as_event(event));
    }

    bool queryEvent(void *event) const override {
        bool done = true;
        if (event)
            check(cairn_event_query(as_event(event), &done));
        return done;
    }

    void synchronizeEvent(void *event) const override {
        if (event)
            wait_for([event] { return cairn_event_synchronize(as_event(event)); });
    }

    double elapsedTime(void *start, void *end, const c10::DeviceIndex) const override {
        double milliseconds = 0;
        check(cairn_event_elapsed(as_event(start), as_event(end), &milliseconds));
        return milliseconds;
    }

    void destroyEvent(void *event, const c10::DeviceIndex) const noexcept override {
        cairn_event_destroy(as_event(event));
    }

    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        record_stream(data, stream);
    }
};

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return count_or_none() > 0; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::DeviceIndex deviceCount() const override { return count_or_none(); }
    c10::DeviceIndex getCurrentDevice() const override { return current_index; }
    void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }

    c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
        return std::exchange(current_index, check_device({kType, index}));
    }

    c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
        return exchangeDevice(index);
    }

    const at::Generator &getDefaultGenerator(c10::DeviceIndex index) const override {
        OnDevice on(c10::Device(kType, index));
        return default_generator();
    }

    at::Generator getNewGenerator(c10::DeviceIndex index) const override {
        OnDevice on(c10::Device(kType, index));
        return new_generator();
    }

    at::Device getDeviceFromPtr(void *) const override { return device(); }
    bool isPinnedPtr(const void *data) const override { return cairn_is_pinned(data); }
    c10::Allocator *getPinnedMemoryAllocator() const override { return pinned_allocator(); }

    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t size) const override {
        resize_storage(storage, size);
    }
};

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
    if (previous_)
        current_index = *previous_;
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

// PyTorch keeps these until the process ends, and may use them while it does.
void register_device() {
    c10::impl::DeviceGuardImplRegistrar(kType, new Guard());
    at::RegisterPrivateUse1HooksInterface(new Hooks());
}

} // namespace npu
