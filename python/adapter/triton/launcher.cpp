#include "triton/launcher.h"

#include "device/device.h"
#include "device/streams.h"
#include "device/waits.h"
#include "fallback/host_capture.h"
#include "triton/arguments.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Stream.h>

#include <array>
#include <span>

namespace npu {
namespace {

using PyArguments = std::span<PyObject *const>;

// Where Triton's CompiledKernel.run has what a launch needs, and how many come before the kernel's.
enum : uint8_t {
    kGridAxes = 3,
    kStream = 3,
    kLaunchMetadata = 6,
    kEnterHook,
    kExitHook,
    kTritonsOwn
};

// Triton's hooks are usually empty chains, and calling one would cost a Python frame.
void call_launch_hook(PyObject *hook, PyObject *metadata) {
    static PyObject *const name = PyUnicode_InternFromString("calls");
    if (hook == Py_None)
        return;
    pybind11::object calls = pybind11::getattr(hook, name, Py_None);
    if (!PyList_Check(calls.ptr()) || PyList_GET_SIZE(calls.ptr()) > 0)
        pybind11::handle{hook}(pybind11::handle(metadata));
}

class TritonLauncher {
public:
    TritonLauncher(const cairn_triton_kernel &kernel, const std::vector<TritonSlot> &slots,
                   const std::vector<int> &written_only, bool with_hooks)
        : kernel_(kernel), with_hooks_(with_hooks) {
        TORCH_CHECK_VALUE(std::ssize(slots) == kernel.parameter_count, name(), " has ",
                          kernel.parameter_count, " parameters, not ", slots.size());
        for (size_t i = 0; i < slots.size(); i++) {
            const auto *nested = std::get_if<std::vector<size_t>>(&slots[i]);
            sources_.push_back(
                {kernel.parameters[i], nested ? *nested : std::vector{std::get<size_t>(slots[i])}});
            TORCH_CHECK_VALUE(!sources_.back().path.empty(), name(), ": a slot is empty");
        }
        for (int number : written_only) {
            TORCH_CHECK_VALUE(number >= 0 && number < kernel.parameter_count &&
                                  kernel.parameters[number].kind == CAIRN_PARAMETER_POINTER,
                              name(), ": parameter ", number, " is not a pointer");
            if (kernel.parameters[number].access & CAIRN_WRITE)
                sources_[number].parameter.access = CAIRN_WRITE;
        }
    }

    void operator()(PyArguments given) {
        size_t first = with_hooks_ ? kTritonsOwn : kGridAxes;
        TORCH_CHECK_TYPE(given.size() >= first, name(), ": a launch takes at least ", first,
                         " arguments, not ", given.size());
        std::array<int32_t, kGridAxes> grid = {size_of(given[0]), size_of(given[1]),
                                               size_of(given[2])};
        TritonArguments arguments(name());
        for (const Source &source : sources_)
            arguments.add(source.parameter, find(source, given.subspan(first)));
        cairn_stream *stream = stream_for(with_hooks_ ? given[kStream] : Py_None, arguments);
        if (with_hooks_)
            call_launch_hook(given[kEnterHook], given[kLaunchMetadata]);
        launch(stream, grid.data(), arguments);
        if (with_hooks_)
            call_launch_hook(given[kExitHook], given[kLaunchMetadata]);
    }

private:
    struct Source {
        cairn_triton_parameter parameter;
        std::vector<size_t> path;
    };

    const char *name() const { return kernel_.routine.name; }

    int32_t size_of(PyObject *value) const {
        TORCH_CHECK_TYPE(PyIndex_Check(value), name(), ": the grid should hold integers, not ",
                         Py_TYPE(value)->tp_name);
        Py_ssize_t size = PyNumber_AsSsize_t(value, nullptr);
        if (size == -1 && PyErr_Occurred())
            throw pybind11::error_already_set();
        TORCH_CHECK_VALUE(size >= 0 && size <= INT32_MAX, name(),
                          ": each size of the grid should be 0 to 2^31 - 1, not ",
                          pybind11::str(value).cast<std::string>());
        return static_cast<int32_t>(size);
    }

    PyObject *find(const Source &source, PyArguments values) const {
        PyObject *value = nullptr;
        for (size_t position : source.path) {
            TORCH_CHECK_TYPE(position < values.size(), name(), ": the argument '",
                             source.parameter.name, "' is missing");
            value = values[position];
            values = PyTuple_Check(value) || PyList_Check(value)
                         ? PyArguments(PySequence_Fast_ITEMS(value), Py_SIZE(value))
                         : PyArguments();
        }
        return value;
    }

    // Triton passes the current stream's id unless it is given another stream. Like any op, the
    // kernel then runs on the current stream of its tensors' device.
    cairn_stream *stream_for(pybind11::handle given, const TritonArguments &arguments) const {
        c10::Stream current = current_stream_of(device().index());
        c10::Stream wanted = current;
        if (THPStream_Check(given.ptr())) {
            const auto *own = reinterpret_cast<const THPStream *>(given.ptr());
            wanted = c10::Stream::unpack3(own->stream_id,
                                          static_cast<c10::DeviceIndex>(own->device_index),
                                          static_cast<c10::DeviceType>(own->device_type));
        } else if (!given.is_none()) {
            TORCH_CHECK_TYPE(PyLong_Check(given.ptr()), name(),
                             ": the stream should be a torch.Stream or its id, not ",
                             Py_TYPE(given.ptr())->tp_name);
            wanted = c10::Stream(c10::Stream::UNSAFE, device(), given.cast<c10::StreamId>());
        }
        if (wanted != current)
            return stream_of(wanted);
        OnDevice on(arguments.device());
        return current_stream();
    }

    void launch(cairn_stream *stream, const int32_t *grid, const TritonArguments &arguments) {
        if (is_exporting())
            refuse_under_capture(
                c10::str(name(), " is a Triton kernel, and a model file can hold only native ops"));
        if (!is_built_) {
            const cairn_triton_kernel *kernel = &kernel_;
            without_gil([&] { check(cairn_triton_build(&kernel, 1)); });
            is_built_ = true;
        }
        auto dispatch = [&] { return arguments.dispatch(stream, kernel_, grid); };
        if (kernel_.has_pointer_tables)
            wait_for(dispatch);
        else
            without_gil([&] { check(dispatch()); });
    }

    const cairn_triton_kernel &kernel_;
    std::vector<Source> sources_;
    bool with_hooks_;
    bool is_built_ = false; // under the GIL
};

// Bound with CPython's own convention, since pybind11's would cost as much as the launch.
PyObject *call_triton_launcher(PyObject *capsule, PyObject *const *given, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    auto *launcher = static_cast<TritonLauncher *>(PyCapsule_GetPointer(capsule, nullptr));
    (*launcher)(PyArguments(given, count));
    Py_RETURN_NONE;
    END_HANDLE_TH_ERRORS
}

} // namespace

pybind11::object make_triton_launcher(const cairn_triton_kernel &kernel,
                                      const std::vector<TritonSlot> &slots,
                                      const std::vector<int> &written_only, bool with_hooks) {
    static PyMethodDef method = {
        "launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_triton_launcher)),
        METH_FASTCALL, nullptr};
    auto launcher = std::make_unique<TritonLauncher>(kernel, slots, written_only, with_hooks);
    pybind11::capsule owner(launcher.release(),
                            [](void *owned) { delete static_cast<TritonLauncher *>(owned); });
    PyObject *function = PyCFunction_New(&method, owner.ptr());
    if (!function)
        throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(function);
}

} // namespace npu
