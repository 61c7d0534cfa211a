#include "device/builtin_types.h"

#include <algorithm>
#include <vector>

namespace npu {
namespace {

PyTypeObject *as_type_object(const pybind11::type &kind) {
    return reinterpret_cast<PyTypeObject *>(kind.ptr());
}

void replace_method(const pybind11::type &kind, const char *name,
                    const pybind11::function &method) {
    if (PyDict_SetItemString(as_type_object(kind)->tp_dict, name, method.ptr()) != 0)
        throw pybind11::error_already_set();
    PyType_Modified(as_type_object(kind));
}

struct FilteredConstructor {
    PyTypeObject *kind;
    newfunc original;
    PyObject *change; // kept until the process ends
};

std::vector<FilteredConstructor> filtered_constructors; // under the GIL

PyObject *construct_filtered(PyTypeObject *kind, PyObject *given, PyObject *named) {
    const FilteredConstructor own = *std::ranges::find_if(
        filtered_constructors, [kind](auto &entry) { return PyType_IsSubtype(kind, entry.kind); });
    const auto changed =
        pybind11::reinterpret_steal<pybind11::object>(PyObject_Call(own.change, given, named));
    if (!changed ||
        !PyArg_ParseTuple(changed.ptr(), "O!O!", &PyTuple_Type, &given, &PyDict_Type, &named))
        return nullptr;
    return own.original(kind, given, named);
}

// `change` takes the constructor's arguments, and gives a tuple and a dict to use instead.
void filter_constructor(const pybind11::type &kind, const pybind11::function &change) {
    PyTypeObject *own = as_type_object(kind);
    if (own->tp_new == construct_filtered)
        return;
    filtered_constructors.push_back({own, own->tp_new, change.inc_ref().ptr()});
    own->tp_new = construct_filtered;
}

} // namespace

void define_builtin_types(pybind11::module_ &module) {
    module.def("replace_method", &replace_method);
    module.def("filter_constructor", &filter_constructor);
}

} // namespace npu
