#include "device/hooks.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/generator.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace npu {

namespace {

// PyTorch's callers are noexcept, so a bad setting is reported at the device's first use instead.
c10::DeviceIndex count_or_none() noexcept {
    int count = 0;
    cairn_device_count(&count);
    return static_cast<c10::DeviceIndex>(count);
}

cairn_event *as_event(void *event) {
    return static_cast<cairn_event *>(event);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
    explicit Guard(CollectiveWaiter waiter) : wait_for_collectives_(waiter) {}

    c10::DeviceType type() const override { return kType; }
    c10::DeviceIndex deviceCount() const noexcept override { return count_or_none(); }
    c10::Device getDevice() const override { return device(); }
    void setDevice(c10::Device given) const override { exchange_device_index(check_device(given)); }

    void uncheckedSetDevice(c10::Device given) const noexcept override {
        if (given.has_index() && given.index() < CAIRN_MAX_DEVICES)
            exchange_device_index(given.index());
    }

    c10::Device exchangeDevice(c10::Device given) const override {
        return {kType, exchange_device_index(check_device(given))};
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

    // PyTorch 2.11's interface lacks this method, so it cannot be marked `override`.
    bool isStreamCapturing(const c10::Stream &stream) const { // NOLINT(*-override)
        return report_capture(cairn_stream_is_capturing(stream_of(stream)));
    }

    void synchronizeStream(const c10::Stream &stream) const override {
        cairn_stream *own = stream_of(stream);
        wait_for([own] { return cairn_stream_synchronize(own); });
    }

    void synchronizeDevice(const c10::DeviceIndex index) const override {
        c10::DeviceIndex own = check_device({kType, index});
        std::exception_ptr failure = wait_for_collectives_(own);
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

private:
    CollectiveWaiter wait_for_collectives_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return count_or_none() > 0; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::DeviceIndex deviceCount() const override { return count_or_none(); }
    c10::DeviceIndex getCurrentDevice() const override { return device().index(); }
    void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }

    c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
        return exchange_device_index(check_device({kType, index}));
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

// PyTorch keeps these until the process ends, and may use them while it does.
void register_device(CollectiveWaiter wait_for_collectives) {
    c10::impl::DeviceGuardImplRegistrar(kType, new Guard(wait_for_collectives));
    at::RegisterPrivateUse1HooksInterface(new Hooks());
}

} // namespace npu
