#include "device/profiler.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/kineto.h"
#include "device/streams.h"
#include "device/waits.h"

#include <c10/core/Allocator.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

namespace npu {
namespace {

using Stamp = torch::profiler::impl::ProfilerVoidEventStub;

struct Stubs final : torch::profiler::impl::ProfilerStubs {
    void record(c10::DeviceIndex *index, Stamp *stamp, int64_t *cpu_time) const override {
        if (index)
            *index = device().index();
        if (cpu_time)
            *cpu_time = c10::getTime();
        cairn_event *event = nullptr;
        check(cairn_event_create(true, &event));
        *stamp = std::shared_ptr<cairn_event>(event, cairn_event_destroy);
        cairn_stream *stream = current_stream();
        wait_for([&] { return cairn_event_record(event, stream); });
    }

    // In microseconds. Events that were captured have no time.
    float elapsed(const Stamp *first, const Stamp *last) const override {
        auto *start = static_cast<cairn_event *>(first->get());
        auto *end = static_cast<cairn_event *>(last->get());
        double milliseconds = 0;
        without_gil([&] {
            cairn_event_synchronize(start);
            cairn_event_synchronize(end);
        });
        bool is_known = cairn_event_elapsed(start, end, &milliseconds) == CAIRN_OK;
        return is_known ? static_cast<float>(milliseconds * 1000) : 0;
    }

    bool enabled() const override { return true; }

    void onEachDevice(std::function<void(int)> act) const override {
        for (c10::DeviceIndex index = 0; index < device_count(); index++) {
            OnDevice on(c10::Device(kType, index));
            act(index);
        }
    }

    void synchronize() const override {
        wait_for([] { return cairn_synchronize(); });
    }

    // Only marker APIs such as NVTX use these.
    void mark(const char *) const override {}
    void rangePush(const char *) const override {}
    void rangePop() const override {}
};

} // namespace

void register_profiler() {
    torch::profiler::impl::registerPrivateUse1Methods(new Stubs());
    register_kineto_plugin();
}

void report_memory(void *address, int64_t change, int index) {
    if (index >= 0)
        c10::reportMemoryUsageToProfiler(address, change,
                                         cairn_memory_gauge(index, CAIRN_ALLOCATED_BYTES).current,
                                         cairn_memory_gauge(index, CAIRN_RESERVED_BYTES).current,
                                         {kType, static_cast<c10::DeviceIndex>(index)});
}

} // namespace npu
