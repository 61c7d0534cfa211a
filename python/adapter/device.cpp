// The device, its streams and its events, behind PyTorch's interfaces.
#include "adapter.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <Python.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <mutex>

namespace npu {

void raise(cairn_status status) {
    std::string message = cairn_last_error();
    TORCH_CHECK_WITH(OutOfMemoryError, status != CAIRN_OUT_OF_MEMORY, message);
    TORCH_CHECK_INDEX(status != CAIRN_OUT_OF_RANGE, message);
    TORCH_CHECK(false, message);
}

void check_device(c10::Device given) {
    TORCH_CHECK(given.type() == kType, "Expected an npu device, but got ", given);
    TORCH_CHECK(given.index() < kDeviceCount, "Invalid device ", given, ": the only one is ",
                device());
}

void without_gil(c10::function_ref<void()> call) {
    PyThreadState *state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    call();
    if (state)
        PyEval_RestoreThread(state);
}

void wait_for(c10::function_ref<cairn_status()> call) {
    cairn_status status = CAIRN_OK;
    without_gil([&] { status = call(); });
    check(status);
}

namespace {

// PyTorch never says when it is done with a stream, so ids are dealt in turn from a pool, as
// CUDA's are. Id 0 is the default stream.
constexpr c10::StreamId kPoolSize = 32;
std::array<std::atomic<cairn_stream *>, kPoolSize + 1> streams;
thread_local c10::StreamId current_id = 0;

cairn_stream *stream_with_id(c10::StreamId id) {
    cairn_stream *stream = id > 0 && id <= kPoolSize ? streams[id].load() : nullptr;
    if (id == 0) {
        check(cairn_default_stream(&stream));
        if (!streams[0].load(std::memory_order_relaxed))
            streams[0] = stream;
    }
    TORCH_CHECK(stream, "There is no npu stream with id ", id);
    return stream;
}

c10::Stream wrap_stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, device(), id);
}

c10::Stream deal_stream() {
    static std::mutex lock;
    static c10::StreamId last = 0;
    stream_with_id(0); // refuses a forked child, which may have inherited the lock
    std::lock_guard<std::mutex> guard(lock);
    last = last % kPoolSize + 1;
    for (int tries = 1; tries < kPoolSize && cairn_stream_is_capturing(streams[last]); tries++)
        last = last % kPoolSize + 1;
    cairn_stream *stream = streams[last];
    check(stream ? cairn_stream_wait_device(stream) : cairn_stream_create(&stream));
    streams[last] = stream;
    return wrap_stream(last);
}

cairn_event *as_event(void *event) {
    return static_cast<cairn_event *>(event);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return kType; }
    c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
    c10::Device getDevice() const override { return device(); }
    void setDevice(c10::Device given) const override { check_device(given); }
    void uncheckedSetDevice(c10::Device) const noexcept override {}

    c10::Device exchangeDevice(c10::Device given) const override {
        check_device(given);
        return device();
    }

    c10::Stream getStream(c10::Device given) const override {
        check_device(given);
        return wrap_stream(current_id);
    }

    c10::Stream getDefaultStream(c10::Device given) const override {
        check_device(given);
        return wrap_stream(0);
    }

    c10::Stream getNewStream(c10::Device given, int) const override {
        check_device(given);
        return deal_stream();
    }

    c10::Stream getStreamFromGlobalPool(c10::Device given, bool) const override {
        return getNewStream(given, 0);
    }

    c10::Stream exchangeStream(c10::Stream stream) const override {
        if (stream.id() != 0)
            stream_of(stream);
        return wrap_stream(std::exchange(current_id, stream.id()));
    }

    void *getStreamNativeHandle(const c10::Stream stream) const override {
        return stream_of(stream);
    }

    bool queryStream(const c10::Stream &stream) const override {
        bool idle = false;
        check(cairn_stream_query(stream_of(stream), &idle));
        return idle;
    }

    bool isStreamCapturing(const c10::Stream &stream) const override {
        return cairn_stream_is_capturing(stream_of(stream));
    }

    void synchronizeStream(const c10::Stream &stream) const override {
        cairn_stream *own = stream_of(stream);
        wait_for([own] { return cairn_stream_synchronize(own); });
    }

    void synchronizeDevice(const c10::DeviceIndex index) const override {
        check_device({kType, index});
        wait_for([] { return cairn_synchronize(); });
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
        cairn_stream *own = stream_of(stream);
        if (event)
            wait_for([&] { return cairn_stream_wait_event(own, as_event(event)); });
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
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
    c10::DeviceIndex getCurrentDevice() const override { return 0; }
    void setCurrentDevice(c10::DeviceIndex index) const override { check_device({kType, index}); }

    c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
        setCurrentDevice(index);
        return 0;
    }

    c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
        return exchangeDevice(index);
    }

    const at::Generator &getDefaultGenerator(c10::DeviceIndex index) const override {
        setCurrentDevice(index);
        return default_generator();
    }

    at::Generator getNewGenerator(c10::DeviceIndex index) const override {
        setCurrentDevice(index);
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

cairn_stream *current_stream() {
    return stream_with_id(current_id);
}

cairn_stream *capturing_stream() {
    cairn_stream *stream = streams[current_id];
    return cairn_stream_is_capturing(stream) ? stream : nullptr;
}

cairn_stream *stream_of(const c10::Stream &stream) {
    check_device(stream.device());
    return stream_with_id(stream.id());
}

// PyTorch keeps these until the process ends, and may use them while it does.
void register_device() {
    c10::impl::DeviceGuardImplRegistrar(kType, new Guard());
    at::RegisterPrivateUse1HooksInterface(new Hooks());
}

} // namespace npu
