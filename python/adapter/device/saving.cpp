#include "device/saving.h"

#include "device/waits.h"

#include <caffe2/serialize/inline_container.h>
#include <cairn/private_mappings.h>
#include <torch/csrc/Exceptions.h>

#include <fcntl.h>

#include <memory>
#include <string_view>

namespace npu {
namespace {

using caffe2::serialize::ChunkRecordIterator;
using caffe2::serialize::PyTorchStreamReader;

// The path that a call of Python's is about to truncate, or null. Opening a descriptor again
// truncates nothing, whatever its mode.
PyObject *truncated_by(std::string_view event, PyObject *arguments) {
    bool opens = event == "open";
    if ((!opens && event != "os.truncate") || PyTuple_GET_SIZE(arguments) < (opens ? 3 : 1))
        return nullptr;
    PyObject *file = PyTuple_GET_ITEM(arguments, 0);
    if (!opens)
        return file;
    PyObject *flags = PyTuple_GET_ITEM(arguments, 2);
    bool truncates = PyLong_Check(flags) && (PyLong_AsUnsignedLongMask(flags) & O_TRUNC);
    return truncates && !PyIndex_Check(file) ? file : nullptr;
}

void release_before_truncation(pybind11::handle file) {
    std::string path = "/proc/self/fd/";
    PyObject *encoded = nullptr;
    if (PyLong_Check(file.ptr())) {
        path += pybind11::str(file);
    } else if (PyUnicode_FSConverter(file.ptr(), static_cast<void *>(&encoded))) {
        path = pybind11::reinterpret_steal<pybind11::bytes>(encoded);
    } else {
        PyErr_Clear(); // the call itself refuses it
        return;
    }
    wait_for([&] { return cairn_placement_release_file(path.c_str()); });
}

// Python calls this for every audited event, `id()` among them, so it is not written in Python.
// An exception stops the call.
int audit_truncation(const char *event, PyObject *arguments, void *) {
    PyObject *file = truncated_by(event, arguments);
    if (!file || cairn_is_forked_child())
        return 0;
    HANDLE_TH_ERRORS
    release_before_truncation(file);
    return 0;
    END_HANDLE_TH_ERRORS_RET(-1)
}

void watch_truncations() {
    if (PySys_AddAuditHook(audit_truncation, nullptr) != 0)
        throw pybind11::error_already_set();
}

int first_byte(const c10::Storage &storage) {
    TORCH_CHECK(storage.device().is_cpu() && storage.data() && storage.nbytes() > 0,
                "Only a storage in the CPU's memory has a first byte to read");
    return cairn_peek_byte(static_cast<const uint8_t *>(storage.data()));
}

bool has_ram_budget() {
    cairn_tier_figures figures;
    wait_for([&] { return cairn_placement_figures(CAIRN_RAM_HOT, &figures); });
    return figures.budget != UINT64_MAX;
}

size_t record_size(PyTorchStreamReader &reader, const std::string &name) {
    return reader.getRecordSize(name);
}

// Gives a function that reads the record's next slice into a buffer of just that slice's size.
pybind11::cpp_function open_record(const pybind11::object &owner, const std::string &name,
                                   size_t slice) {
    struct Record {
        pybind11::object owner;
        ChunkRecordIterator slices;
        size_t left;
    };
    auto &reader = owner.cast<PyTorchStreamReader &>();
    size_t size = reader.getRecordSize(name);
    // NOLINTNEXTLINE(modernize-make-shared): the iterator cannot be moved
    std::shared_ptr<Record> record(
        new Record{owner, reader.createChunkReaderIter(name, size, slice), size});
    return pybind11::cpp_function([record, name, slice](const pybind11::buffer &buffer) {
        pybind11::buffer_info target = buffer.request(true);
        size_t wanted = std::min(slice, record->left);
        TORCH_CHECK(static_cast<size_t>(target.size) == wanted, "Expected ", wanted, " bytes");
        TORCH_CHECK(record->slices.next(target.ptr) == wanted, "Cannot read all of the record ",
                    name, ": the file is damaged or incomplete");
        record->left -= wanted;
    });
}

} // namespace

void define_saving(pybind11::module_ &module) {
    module.def("watch_truncations", &watch_truncations);
    module.def("first_byte", torch::wrap_pybind_function(&first_byte));
    module.def("has_ram_budget", torch::wrap_pybind_function(&has_ram_budget));
    module.def("record_size", torch::wrap_pybind_function(&record_size));
    module.def("open_record", torch::wrap_pybind_function(&open_record));
}

} // namespace npu
