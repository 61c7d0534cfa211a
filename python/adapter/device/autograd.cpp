#include "device/autograd.h"

#include "device/device.h"
#include "device/waits.h"

#include <ATen/ops/alias.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

#include <chrono>
#include <future>
#include <thread>

namespace npu {
namespace {

// Another thread of the program may be in a backward pass that never ends.
constexpr std::chrono::seconds kAutogradPatience{5};

// The engine counts the devices once, at its first run, and offers no way to ask.
struct EngineProbe : torch::autograd::Engine {
    static bool has_run() {
        return get_default_engine().*(&EngineProbe::thread_pool_shared_) != nullptr;
    }
    static auto &queues() { return get_default_engine().*(&EngineProbe::device_ready_queues_); }
};

// Runs an empty backward pass on each device, which launches nothing. A device's thread runs one
// task at a time, so by the end it has released every earlier one.
void pass_through_autograd_threads() {
    for (c10::DeviceIndex index = 0; index < device_count(); index++) {
        at::TensorOptions options(c10::Device(kType, index));
        at::Tensor leaf = at::empty({0}, options).requires_grad_();
        torch::autograd::grad({at::alias(leaf)}, {leaf}, {at::empty({0}, options)});
    }
}

} // namespace

// A device's thread is found by its index alone, so those of another kind of device serve too.
void add_missing_autograd_threads() {
    if (!EngineProbe::has_run())
        return;
    using torch::autograd::Engine;
    auto &queues = EngineProbe::queues();
    int count = static_cast<uint8_t>(c10::impl::getDeviceGuardImpl(kType)->deviceCount());
    for (int index = static_cast<int>(queues.size()); index < count; index++) {
        auto queue = std::make_shared<torch::autograd::ReadyQueue>();
        std::thread(&Engine::thread_init, &Engine::get_default_engine(), index, queue, true)
            .detach();
        queues.push_back(queue);
    }
}

// backward() returns before the device's thread drops the pass, which holds a copy of the caller's
// thread-local state, Python objects included. If Python is ending by then, it ends that thread
// inside a destructor, and the process aborts. A new thread has no such state to hand over, and the
// engine runs its nodes last, because their sequence numbers start from zero.
void wait_for_autograd() {
    if (!EngineProbe::has_run())
        return;
    std::packaged_task<void()> pass(pass_through_autograd_threads);
    std::future<void> done = pass.get_future(); // keeps any error, which no caller could act on
    try {
        std::thread(std::move(pass)).detach();
    } catch (const std::system_error &) {
        return;
    }
    without_gil([&] { done.wait_for(kAutogradPatience); });
}

} // namespace npu
