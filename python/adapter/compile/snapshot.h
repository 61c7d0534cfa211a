// Tells quickly whether Python objects, such as a model's modules, still hold what they once did.
#pragma once

#include "adapter.h"

#include <pybind11/pybind11.h>

#include <vector>

namespace npu {

// It keeps nothing alive, and only compares addresses. So the caller must keep each type, and each
// item that is neither a container nor a tensor, or another object could take its address.
class Snapshot {
public:
    // A container is a dict, a list, a tuple or an object with a `__dict__`. Each container and
    // tensor must be a root, or an item of an earlier container: that proves it alive in `read`.
    Snapshot(const pybind11::list &roots, const pybind11::list &containers,
             const pybind11::list &tensors);

    // A tuple of the tensors, or None if a root or any container's item is another object now.
    pybind11::object read(const pybind11::list &roots) const;

private:
    struct Object {
        PyObject *address;
        const PyTypeObject *type;
        size_t begin = 0, end = 0; // of its items
        size_t lines_end = 0;
    };

    Object record(PyObject *container);
    bool holds_items_of(PyObject *container, const Object &recorded) const;

    std::vector<const PyObject *> items_;
    // Where the containers' memory was, in order. It is only prefetched, so it may be stale.
    std::vector<const void *> lines_;
    Object roots_;
    std::vector<Object> containers_, tensors_;
};

} // namespace npu
