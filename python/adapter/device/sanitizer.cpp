#include "device/sanitizer.h"

#include "device/streams.h"
#include "device/waits.h"

#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>

namespace npu {
namespace {

// Past the first few, frames of installed code are left out, to make room for the user's own.
constexpr int kQuotedFrames = 6;
constexpr int kInstalledFrames = 3;
constexpr size_t kQuotedSourceLength = 160;

// The packages between the user's line and the device.
constexpr std::array<std::string_view, 5> kUnquotedPackages = {"torch", "torch_cairn", "torch_npu",
                                                               "triton", "triton_cairn"};

template <class Object>
pybind11::object owning(Object *object) {
    return pybind11::reinterpret_steal<pybind11::object>(reinterpret_cast<PyObject *>(object));
}

PyFrameObject *as_frame(const pybind11::object &frame) {
    return reinterpret_cast<PyFrameObject *>(frame.ptr());
}

// A file's name may hold any bytes.
std::string code_text(const pybind11::object &frame, const char *attribute) {
    pybind11::object text = owning(PyFrame_GetCode(as_frame(frame))).attr(attribute);
    pybind11::object bytes = owning(PyUnicode_EncodeFSDefault(text.ptr()));
    if (!bytes)
        throw pybind11::error_already_set();
    return bytes.cast<std::string>();
}

bool is_quoted(const pybind11::object &frame) {
    PyObject *module = PyDict_GetItemString(frame.attr("f_globals").ptr(), "__name__");
    const char *text = module && PyUnicode_Check(module) ? PyUnicode_AsUTF8(module) : nullptr;
    std::string_view name = text ? text : "";
    return std::ranges::count(kUnquotedPackages, name.substr(0, name.find('.'))) == 0;
}

// The standard library's, or a package's.
bool is_installed(const std::string &path) {
    return path.find("/lib/python3") != std::string::npos || path.starts_with("<frozen ");
}

// It runs no Python, which Dynamo might try to compile. The GIL guards the cache.
const std::string &quoted_source(const std::string &path, int number) {
    static auto *cache = new std::map<std::pair<std::string, int>, std::string>();
    auto [entry, is_new] = cache->try_emplace({path, number});
    if (is_new) {
        std::ifstream file(path);
        std::string line;
        for (int i = 0; i < number && std::getline(file, line); i++) {
        }
        if (size_t start = line.find_first_not_of(" \t"); file && start != std::string::npos)
            entry->second = "    " + line.substr(start, kQuotedSourceLength) + "\n";
    }
    return entry->second;
}

// Autograd's thread has no stack of its own, but the caller of backward() waits in this function.
pybind11::object frame_of_backward() {
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread;
         thread = PyThreadState_Next(thread))
        if (pybind11::object frame = owning(PyThreadState_GetFrame(thread));
            frame && code_text(frame, "co_name") == "_engine_run_backward")
            return frame;
    return {};
}

// As a traceback has them, the innermost last.
std::string python_lines(size_t room) {
    pybind11::object frame = owning(PyThreadState_GetFrame(PyThreadState_Get()));
    auto node = torch::autograd::get_current_node();
    std::string lines = node ? "  In the backward pass, at " + node->name() + "\n" : "";
    if (node && !frame)
        frame = frame_of_backward();
    for (int count = 0; frame && count < kQuotedFrames;
         frame = owning(PyFrame_GetBack(as_frame(frame)))) {
        if (!is_quoted(frame))
            continue;
        std::string path = code_text(frame, "co_filename");
        if (count >= kInstalledFrames && is_installed(path))
            continue;
        int number = PyFrame_GetLineNumber(as_frame(frame));
        std::string entry = "  File \"" + path + "\", line " + std::to_string(number) + ", in " +
                            code_text(frame, "co_name") + "\n";
        entry += quoted_source(path, number);
        if (count++ > 0 && lines.size() + entry.size() >= room)
            break;
        lines.insert(0, entry);
    }
    return lines;
}

// As in `without_gil`, no guard holds the GIL: taking it may unwind a daemon thread.
void locate_in_python(char *text, size_t size) {
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState())
        return;
    PyGILState_STATE state = PyGILState_Ensure();
    try {
        pybind11::error_scope pending_error;
        std::snprintf(text, size, "%s", python_lines(size).c_str());
    } catch (const std::exception &) {
        std::snprintf(text, size, "  (Python's stack cannot be read)\n");
    }
    PyGILState_Release(state);
}

} // namespace

void register_sanitizer() {
    cairn_sanitizer_set_locator(locate_in_python);
}

void SanitizerScope::check_only(std::span<const cairn_operand> operands) {
    if (!scope_)
        return;
    cairn_stream *stream = current_stream();
    wait_for([&] {
        return cairn_sanitizer_check(stream, operands.data(), static_cast<int>(operands.size()));
    });
    scope_->is_checked = true;
}

} // namespace npu
