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
    return {container, Py_TYPE(container), begin, items_.size()};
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
    for (const Object &container : containers_)
        if (!holds_items_of(container.address, container))
            return pybind11::none();
    for (size_t i = 0; i < tensors_.size(); i++) {
        if (Py_TYPE(tensors_[i].address) != tensors_[i].type)
            return pybind11::none();
        PyTuple_SET_ITEM(tensors.ptr(), i, Py_NewRef(tensors_[i].address));
    }
    return tensors;
}

} // namespace npu
