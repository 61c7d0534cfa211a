#include "compile/step_numbers.h"

#include "device/device.h"
#include "device/storage.h"
#include "device/streams.h"
#include "device/waits.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <optional>
#include <vector>

namespace npu {
namespace {

namespace py = pybind11;

bool is_plain_setting(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyUnicode_CheckExact(value);
}

// Adds the value's floats to `numbers`, and the rest to `key`. `read_other` does the first for a
// value of any other type, and gives its part of the key.
void read_setting(py::handle value, py::list &key, py::list &numbers,
                  const py::function &read_other) {
    if (PyFloat_Check(value.ptr())) {
        numbers.append(py::float_(PyFloat_AS_DOUBLE(value.ptr())));
        key.append(py::ellipsis());
    } else if (is_plain_setting(value.ptr())) {
        key.append(value);
    } else if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
        const py::tuple items(py::reinterpret_borrow<py::object>(value));
        key.append(py::make_tuple(items.size()));
        if (Py_EnterRecursiveCall(" in an optimiser's setting") != 0)
            throw py::error_already_set();
        const auto leave = c10::make_scope_exit(Py_LeaveRecursiveCall);
        for (py::handle item : items)
            read_setting(item, key, numbers, read_other);
    } else {
        key.append(read_other(value));
    }
}

// The numbers come in the order in which `_with_scalars` of optimizers.py replaces them.
py::tuple read_settings(const py::iterable &groups, const py::frozenset &unread, py::list numbers,
                        const py::function &read_other) {
    py::list key;
    for (py::handle group : groups) {
        for (auto [name, value] : group.cast<py::dict>()) {
            key.append(name);
            if (!unread.contains(name))
                read_setting(py::reinterpret_borrow<py::object>(value), key, numbers, read_other);
        }
    }
    return py::tuple(key);
}

// Tensors of rank 0, which were on the CPU when they were found.
class StepCounts {
public:
    explicit StepCounts(std::vector<at::Tensor> counts) : counts_(std::move(counts)) {}

    // None if one has left the CPU.
    py::object read() const {
        py::list values(counts_.size());
        for (size_t i = 0; i < counts_.size(); i++) {
            const at::Tensor &count = counts_[i];
            if (!count.is_cpu() || count.dim() != 0)
                return py::none();
            if (count.scalar_type() == at::kFloat)
                values[i] = py::float_(*count.const_data_ptr<float>());
            else
                values[i] = py::cast(count.item());
        }
        return values;
    }

    void write(const std::vector<double> &values) const {
        TORCH_CHECK(values.size() == counts_.size(), "Expected a value for each count");
        for (size_t i = 0; i < counts_.size(); i++) {
            if (counts_[i].scalar_type() == at::kFloat)
                *counts_[i].mutable_data_ptr<float>() = static_cast<float>(values[i]);
            else
                counts_[i].fill_(values[i]);
        }
    }

private:
    std::vector<at::Tensor> counts_;
};

// Tensors of rank 0 on one device, each of which follows one of a list of numbers.
class ScalarTensors {
public:
    void add(size_t number, at::Tensor tensor) {
        scalars_.push_back({number, std::move(tensor), std::nullopt});
    }

    void fill(const py::list &values) {
        auto forget = c10::make_scope_exit([this] {
            for (Scalar &own : scalars_)
                own.bits.reset();
        });
        c10::SmallVector<std::pair<cairn_tensor, double>, 8> stale;
        for (Scalar &own : scalars_) {
            const auto value = values[own.number].cast<double>();
            if (own.bits == std::bit_cast<uint64_t>(value))
                continue;
            own.bits = std::bit_cast<uint64_t>(value);
            TORCH_CHECK(describe(own.tensor, stale.emplace_back(cairn_tensor{}, value).first));
        }
        if (!stale.empty()) {
            OnDevice on(scalars_[0].tensor.device());
            cairn_stream *stream = current_stream();
            without_gil([&] {
                for (const auto &[view, value] : stale)
                    check(cairn_fill(stream, &view, cairn_real_value(value)));
            });
        }
        forget.release();
    }

private:
    struct Scalar {
        size_t number;
        at::Tensor tensor;
        std::optional<uint64_t> bits; // of the value that it has
    };

    std::vector<Scalar> scalars_;
};

} // namespace

void define_step_numbers(py::module_ &module) {
    module.def("read_settings", read_settings);
    py::class_<StepCounts>(module, "StepCounts")
        .def(py::init<std::vector<at::Tensor>>())
        .def("read", &StepCounts::read)
        .def("write", &StepCounts::write);
    py::class_<ScalarTensors>(module, "ScalarTensors")
        .def(py::init<>())
        .def("add", &ScalarTensors::add)
        .def("fill", torch::wrap_pybind_function(
                         [](ScalarTensors &self, const py::list &values) { self.fill(values); }));
}

} // namespace npu
