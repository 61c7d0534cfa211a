#include "device/streams.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/stream_handle.h"
#include "device/waits.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/util/thread_name.h>
#include <cairn/private_sanitizer.h>
#include <torch/csrc/autograd/graph_task.h>

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

namespace npu {
namespace {

// Id 0 is the default stream, and the others take the pool's streams in turn, as CUDA's do.
constexpr c10::StreamId kPoolSize = 32;

struct StreamPool {
    std::array<std::atomic<cairn_stream *>, kPoolSize + 1> streams;
    std::atomic<c10::StreamId> last_id;

    std::atomic<cairn_stream *> &operator[](c10::StreamId id) {
        return streams[id == 0 ? 0 : id % kPoolSize + 1];
    }
};

std::array<StreamPool, CAIRN_MAX_DEVICES> stream_pools;
thread_local std::array<c10::StreamId, CAIRN_MAX_DEVICES> current_stream_ids;

// Ids share the pool's streams, and threads share the default one. So that a capture takes nobody
// else's work, each id that is part of it has a stream of its own meanwhile.
struct CapturingStream {
    c10::Stream stream;
    cairn_stream *own;
};

std::mutex capturing_lock;
std::vector<CapturingStream> capturing_streams;
std::atomic<bool> is_any_capturing;

// PyTorch hands this thread-local state on to the threads that run a backward pass.
constexpr const char *kCapturingThread = "npu.capturing";

// Whether this thread's work on the default stream belongs to a capture. An autograd thread counts
// between tasks too, where it only synchronizes the streams of a finished backward pass.
bool works_for_a_capture() {
    return at::impl::ThreadLocalPythonObjects::contains(kCapturingThread) ||
           (torch::autograd::get_current_graph_task_id() < 0 &&
            c10::getThreadName().starts_with("pt_autograd"));
}

cairn_stream *find_capturing(const c10::Stream &stream) {
    if (!is_any_capturing.load(std::memory_order_relaxed) || cairn_is_forked_child())
        return nullptr;
    std::lock_guard<std::mutex> guard(capturing_lock);
    for (const CapturingStream &entry : capturing_streams)
        if (entry.stream == stream && (stream.id() != 0 || works_for_a_capture()))
            return entry.own;
    return nullptr;
}

// `enter` makes a new stream part of a capture.
void add_capturing(const c10::Stream &stream,
                   c10::function_ref<cairn_status(cairn_stream *)> enter) {
    cairn_stream *own = nullptr;
    wait_for([&] { return cairn_device_stream_create(stream.device_index(), &own); });
    cairn_stream_set_id(own, stream.id());
    try {
        wait_for([&] { return enter(own); });
    } catch (...) {
        cairn_stream_destroy(own);
        throw;
    }
    std::lock_guard<std::mutex> guard(capturing_lock);
    capturing_streams.push_back({stream, own});
    is_any_capturing = true;
}

c10::Stream stream_with_id(c10::DeviceIndex index, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kType, index}, id);
}

// Null if it has not been used yet.
cairn_stream *known_stream(const c10::Stream &stream) {
    cairn_stream *capturing = find_capturing(stream);
    return capturing ? capturing : stream_pools[stream.device_index()][stream.id()].load();
}

} // namespace

c10::Stream new_stream(c10::DeviceIndex index) {
    static std::mutex lock;
    stream_of(stream_with_id(index, 0)); // refuses a forked child, which may have the lock held
    StreamPool &pool = stream_pools[index];
    c10::StreamId id = 0;
    wait_for([&] {
        std::lock_guard<std::mutex> guard(lock);
        id = pool.last_id + 1;
        cairn_stream *stream = pool[id];
        cairn_status status =
            stream ? cairn_stream_wait_device(stream) : cairn_device_stream_create(index, &stream);
        if (status == CAIRN_OK) {
            pool[id] = stream;
            pool.last_id = id;
        }
        return status;
    });
    return stream_with_id(index, id);
}

c10::Stream current_stream_of(c10::DeviceIndex index) {
    return stream_with_id(index, current_stream_ids[index]);
}

void set_current_stream(c10::Stream stream) {
    if (stream.id() != 0)
        stream_of(stream);
    current_stream_ids[check_device(stream.device())] = stream.id();
}

cairn_stream *lasting_stream_of(const c10::Stream &stream) {
    c10::DeviceIndex index = check_device(stream.device());
    StreamPool &pool = stream_pools[index];
    TORCH_CHECK(stream.id() >= 0 && stream.id() <= pool.last_id, "There is no npu stream with id ",
                stream.id());
    if (stream.id() == 0) {
        cairn_stream *usual = nullptr;
        check(cairn_device_default_stream(index, &usual));
        pool[0] = usual;
    }
    return pool[stream.id()];
}

cairn_stream *stream_of(const c10::Stream &stream) {
    lasting_stream_of(stream);
    cairn_stream *known = known_stream(stream_with_id(check_device(stream.device()), stream.id()));
    cairn_stream_set_id(known, stream.id()); // of the ids that share it, the latest to be named
    return known;
}

cairn_stream *current_stream() {
    c10::Stream stream = current_stream_of(device().index());
    cairn_stream *known = known_stream(stream);
    return known ? known : stream_of(stream);
}

cairn_stream *capturing_stream() {
    cairn_stream *stream = known_stream(current_stream_of(device().index()));
    return cairn_stream_is_capturing(stream) ? stream : nullptr;
}

// Cairn refuses the default stream, and one that is capturing already.
void begin_capture(c10::function_ref<cairn_status(cairn_stream *)> begin) {
    c10::Stream stream = current_stream_of(device().index());
    cairn_stream *usual = current_stream();
    if (stream.id() == 0 || find_capturing(stream))
        wait_for([&] { return begin(usual); });
    else
        add_capturing(stream, begin);
    at::impl::ThreadLocalPythonObjects::set(kCapturingThread, nullptr);
}

void finish_capture() {
    if (cairn_is_forked_child())
        return;
    std::vector<cairn_stream *> ended;
    {
        std::lock_guard<std::mutex> guard(capturing_lock);
        std::erase_if(capturing_streams, [&](const CapturingStream &entry) {
            return !cairn_stream_is_capturing(entry.own) && ended.emplace_back(entry.own);
        });
        is_any_capturing = !capturing_streams.empty();
    }
    for (cairn_stream *stream : ended)
        without_gil([stream] { cairn_stream_destroy(stream); });
    if (!capturing_stream() && at::impl::ThreadLocalPythonObjects::contains(kCapturingThread))
        at::impl::ThreadLocalPythonObjects::erase(kCapturingThread);
}

void wait_for_event(const c10::Stream &stream, cairn_event *event) {
    auto wait = [event](cairn_stream *own) { return cairn_stream_wait_event(own, event); };
    cairn_stream *usual = stream_of(stream);
    if (is_any_capturing && !cairn_stream_is_capturing(usual) && cairn_event_is_captured(event) &&
        (stream.id() != 0 || works_for_a_capture()))
        add_capturing(stream, wait);
    else
        wait_for([&] { return wait(usual); });
}

} // namespace npu
