#include "device/timing.h"

#include "device/errors.h"
#include "device/stream_handle.h"
#include "device/streams.h"
#include "device/waits.h"

#include <cairn/private_ranges.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <thread>

namespace npu {
namespace {

uintptr_t stream_handle(const c10::Stream &stream) {
    return std::bit_cast<uintptr_t>(lasting_stream_of(stream));
}

uintptr_t begin_range(const std::string &name, const std::optional<c10::Stream> &stream) {
    cairn_stream *own = stream ? stream_of(*stream) : nullptr;
    cairn_range *range = nullptr;
    wait_for([&] { return cairn_range_begin(name.c_str(), own, &range); });
    return std::bit_cast<uintptr_t>(range);
}

void end_range(uintptr_t range) {
    without_gil([range] { check(cairn_range_end(std::bit_cast<cairn_range *>(range))); });
}

const char *sleep_on_queue(const cairn_operand *, int, void *nanoseconds) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(std::bit_cast<int64_t>(nanoseconds)));
    return nullptr;
}

void queue_sleep(int64_t nanoseconds) {
    cairn_stream *stream = current_stream();
    wait_for([&] {
        return cairn_host_call(stream, "sleep", nullptr, 0, sleep_on_queue,
                               std::bit_cast<void *>(nanoseconds));
    });
}

} // namespace

void define_timing(pybind11::module_ &module) {
    module.def("stream_handle", torch::wrap_pybind_function(&stream_handle));
    module.def("begin_range", torch::wrap_pybind_function(&begin_range));
    module.def("end_range", torch::wrap_pybind_function(&end_range));
    module.def("queue_sleep", torch::wrap_pybind_function(&queue_sleep));
}

} // namespace npu
