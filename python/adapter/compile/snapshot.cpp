#include "compile/snapshot.h"

#include <algorithm>

namespace npu {
namespace {

// Stops at the first item for which `visit` gives false. A dict's keys are items too.
template <class Visit>
bool all_items(PyObject *container, Visit visit) {
    if (PyList_Check(container) || PyTuple_Check(container)) {
        PyObject **items = PySequence_Fast_ITEMS(container);
        return std::all_of(items, items + PySequence_Fast_GET_SIZE(container), visit);
    }
    pybind11::object attributes;
    if (!PyDict_Check(container)) {
        container = PyObject_GenericGetDict(container, nullptr);
        if (!container)
            throw pybind11::error_already_set();
        attributes = pybind11::reinterpret_steal<pybind11::object>(container);
    }
    PyObject *key = nullptr;
    PyObject *value = nullptr;
    Py_ssize_t position = 0;
    for (Py_ssize_t left = PyDict_GET_SIZE(container); left > 0; left--)
        if (!PyDict_Next(container, &position, &key, &value) || !visit(key) || !visit(value))
            return false;
    return true;
}

// A model's run leaves none of its Python objects in the cache, and waiting for each in turn would
// be most of a check's time.
constexpr size_t kLinesAhead = 24;
constexpr size_t kLineBytes = 64;

void add_lines(std::vector<const void *> &lines, const void *start, size_t bytes) {
    for (size_t done = 0; start && done < bytes; done += kLineBytes)
        lines.push_back(static_cast<const char *>(start) + done);
}

void add_lines_of(std::vector<const void *> &lines, PyObject *container) {
    lines.push_back(container);
    if (PyList_Check(container) || PyTuple_Check(container))
        return;
    auto dict = pybind11::reinterpret_borrow<pybind11::object>(container);
    if (!PyDict_Check(container)) {
        dict = pybind11::reinterpret_steal<pybind11::object>(
            PyObject_GenericGetDict(container, nullptr));
        if (!dict)
            throw pybind11::error_already_set();
        lines.push_back(reinterpret_cast<PyObject **>(container) - 1); // its dict may be named here
        lines.push_back(dict.ptr());
    }
    const auto *fields = reinterpret_cast<const PyDictObject *>(dict.ptr());
    auto size = static_cast<size_t>(PyDict_GET_SIZE(dict.ptr()));
    lines.push_back(&fields->ma_used);
    if (size > 0) {
        add_lines(lines, fields->ma_keys, 2 * kLineBytes + 3 * sizeof(void *) * size);
        add_lines(lines, fields->ma_values, kLineBytes + sizeof(void *) * size);
    }
}

} // namespace

Snapshot::Snapshot(const pybind11::list &roots, const pybind11::list &containers,
                   const pybind11::list &tensors)
    : roots_(record(roots.ptr())) {
    for (pybind11::handle container : containers)
        containers_.push_back(record(container.ptr()));
    for (pybind11::handle tensor : tensors)
        tensors_.push_back({tensor.ptr(), Py_TYPE(tensor.ptr())});
    // Another thread may have taken an object out of its container since the caller found it there.
    std::vector<const PyObject *> sorted = items_;
    std::ranges::sort(sorted);
    auto is_held = [&](const Object &own) {
        return std::ranges::binary_search(sorted, static_cast<const PyObject *>(own.address));
    };
    if (!std::ranges::all_of(containers_, is_held) || !std::ranges::all_of(tensors_, is_held))
        roots_.type = nullptr;
}

Snapshot::Object Snapshot::record(PyObject *container) {
    size_t begin = items_.size();
    all_items(container, [this](const PyObject *item) { return items_.emplace_back(item); });
    add_lines_of(lines_, container);
    return {container, Py_TYPE(container), begin, items_.size(), lines_.size()};
}

bool Snapshot::holds_items_of(PyObject *container, const Object &recorded) const {
    size_t next = recorded.begin;
    auto is_next = [&](const PyObject *item) {
        return next < recorded.end && items_[next++] == item;
    };
    return Py_TYPE(container) == recorded.type && all_items(container, is_next) &&
           next == recorded.end;
}

pybind11::object Snapshot::read(const pybind11::list &roots) const {
    // Allocating may run the garbage collector, and so any code. It comes before the checks.
    pybind11::tuple tensors(tensors_.size());
    if (!holds_items_of(roots.ptr(), roots_))
        return pybind11::none();
    size_t line = 0;
    for (const Object &container : containers_) {
        for (; line < std::min(container.lines_end + kLinesAhead, lines_.size()); line++)
            __builtin_prefetch(lines_[line]);
        if (!holds_items_of(container.address, container))
            return pybind11::none();
    }
    for (size_t i = 0; i < tensors_.size(); i++) {
        if (Py_TYPE(tensors_[i].address) != tensors_[i].type)
            return pybind11::none();
        PyTuple_SET_ITEM(tensors.ptr(), i, Py_NewRef(tensors_[i].address));
    }
    return tensors;
}

} // namespace npu
