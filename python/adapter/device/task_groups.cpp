#include "device/task_groups.h"

#include "device/streams.h"
#include "device/waits.h"

#include <cairn/private_updates.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace npu {
namespace {

struct TaskGroup {
    std::shared_ptr<cairn_task_group> group;
};

class ExternalEvent {
public:
    ExternalEvent() { check(cairn_external_event_create(&event_)); }
    ExternalEvent(const ExternalEvent &) = delete;
    ExternalEvent &operator=(const ExternalEvent &) = delete;

    // It may release a stream, and so queue that one's work.
    ~ExternalEvent() {
        if (Py_IsInitialized())
            without_gil([this] { cairn_external_event_destroy(event_); });
    }

    cairn_external_event *get() const { return event_; }

private:
    cairn_external_event *event_ = nullptr;
};

void call_on_stream(const c10::Stream &stream,
                    c10::function_ref<cairn_status(cairn_stream *)> call) {
    cairn_stream *own = stream_of(stream);
    wait_for([&] { return call(own); });
}

void begin_task_group(c10::Stream stream) {
    call_on_stream(stream, cairn_task_group_begin);
}

TaskGroup end_task_group(c10::Stream stream) {
    cairn_task_group *group = nullptr;
    call_on_stream(stream, [&](cairn_stream *own) { return cairn_task_group_end(own, &group); });
    return {{group, cairn_task_group_release}};
}

void begin_task_update(c10::Stream stream, const TaskGroup &handle) {
    call_on_stream(stream, [&](cairn_stream *own) {
        return cairn_task_update_begin(own, handle.group.get());
    });
}

void end_task_update(c10::Stream stream) {
    call_on_stream(stream, cairn_task_update_end);
}

void submit_event_action(const ExternalEvent &event, c10::Stream stream, int action) {
    call_on_stream(stream, [&](cairn_stream *own) {
        return cairn_external_event_submit(own, static_cast<cairn_event_action>(action),
                                           event.get());
    });
}

} // namespace

void define_task_groups(pybind11::module_ &module) {
    const pybind11::class_<TaskGroup> handle(module, "TaskGroup");
    module.def("begin_task_group", torch::wrap_pybind_function(begin_task_group));
    module.def("end_task_group", torch::wrap_pybind_function(end_task_group));
    module.def("begin_task_update", torch::wrap_pybind_function(begin_task_update));
    module.def("end_task_update", torch::wrap_pybind_function(end_task_update));
    module.def("cancel_task_update", cairn_task_update_cancel);
    pybind11::class_<ExternalEvent>(module, "ExternalEvent")
        .def(pybind11::init<>())
        .def("submit", torch::wrap_pybind_function(submit_event_action));
}

} // namespace npu
