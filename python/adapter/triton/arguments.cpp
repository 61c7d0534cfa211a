#include "triton/arguments.h"

#include "device/device.h"
#include "device/storage.h"

#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace npu {

void TritonArguments::add(const cairn_triton_parameter &parameter, PyObject *value) {
    parameter_ = &parameter;
    if (parameter.kind == CAIRN_PARAMETER_POINTER)
        add_pointer(value);
    else if (parameter.kind == CAIRN_PARAMETER_INTEGER)
        scalars_.push_back(integer_bits(value));
    else
        scalars_.push_back(float_bits(value));
}

cairn_status TritonArguments::dispatch(cairn_stream *stream, const cairn_triton_kernel &kernel,
                                       const int32_t *grid) const {
    return cairn_triton_dispatch(stream, &kernel, grid, operands_.data(),
                                 static_cast<int>(operands_.size()), scalars_.data(),
                                 static_cast<int>(scalars_.size()));
}

std::string TritonArguments::subject() const {
    return c10::str(kernel_name_, ": the argument '", parameter_->name, "' ");
}

// A tensor could pass for a number, but only by waiting for its stream.
uint64_t TritonArguments::integer_bits(PyObject *value) const {
    TORCH_CHECK_TYPE(PyLong_Check(value) || (PyIndex_Check(value) && !THPVariable_Check(value)),
                     subject(), "should be an integer, not ", Py_TYPE(value)->tp_name);
    int overflow = 0;
    auto bits = static_cast<uint64_t>(PyLong_AsLongLongAndOverflow(value, &overflow));
    if (overflow != 0)
        bits = PyLong_AsUnsignedLongLong(
            pybind11::int_(pybind11::reinterpret_borrow<pybind11::object>(value)).ptr());
    if (bits != UINT64_MAX || !PyErr_Occurred())
        return bits;
    if (overflow == 0)
        throw pybind11::error_already_set();
    PyErr_Clear();
    TORCH_CHECK_VALUE(false, subject(), "does not fit in 64 bits");
}

uint64_t TritonArguments::float_bits(PyObject *value) const {
    TORCH_CHECK_TYPE(PyFloat_Check(value) || (PyNumber_Check(value) && !THPVariable_Check(value)),
                     subject(), "should be a float, not ", Py_TYPE(value)->tp_name);
    double number = PyFloat_AsDouble(value);
    if (number == -1 && PyErr_Occurred())
        throw pybind11::error_already_set();
    return std::bit_cast<uint64_t>(number);
}

// A wrapper, such as triton.reinterpret's, has the bounds of its base if it starts where that does.
void TritonArguments::add_pointer(PyObject *value) {
    if (THPVariable_Check(value))
        return add_tensor(THPVariable_Unpack(value));
    if (value == Py_None)
        return add_address(0);
    if (PyLong_Check(value))
        return add_address(integer_bits(value));
    pybind11::handle wrapper(value);
    TORCH_CHECK_TYPE(pybind11::hasattr(wrapper, "data_ptr"), subject(), "should be a tensor, not ",
                     Py_TYPE(value)->tp_name);
    uint64_t address = integer_bits(wrapper.attr("data_ptr")().ptr());
    pybind11::object base = pybind11::getattr(wrapper, "base", Py_None);
    if (!THPVariable_Check(base.ptr()) ||
        std::bit_cast<uintptr_t>(THPVariable_Unpack(base.ptr()).const_data_ptr()) != address)
        return add_address(address);
    add_tensor(bases_.emplace_back(THPVariable_Unpack(base.ptr())));
}

void TritonArguments::add_tensor(const at::Tensor &tensor) {
    c10::Device where = tensor.device();
    bool is_plain = tensor.has_storage() && !tensor.is_nested();
    if (where.type() == kType) {
        if (device_ && *device_ != where)
            refuse_two_devices(*device_, where, " " + subject() + "is on the second.");
        device_ = where;
    } else {
        TORCH_CHECK_VALUE(is_plain && buffer_of(tensor.storage().data_ptr()), subject(),
                          "should be a tensor on the npu or in pinned memory, but it is on ",
                          where);
    }
    if (is_plain && tensor.numel() == 0)
        return add_address(0);
    std::optional<cairn_operand> operand =
        is_plain ? operand_of(tensor, parameter_->access) : std::nullopt;
    TORCH_CHECK_VALUE(operand, subject(),
                      "has no strided memory of its own, as a sparse, quantised or fake tensor has "
                      "none");
    operands_.push_back(*operand);
}

// With no view to go by, the bounds run from the address to the end of its buffer.
void TritonArguments::add_address(uint64_t address) {
    cairn_access access = parameter_->access == CAIRN_READ ? CAIRN_READ : CAIRN_READ_WRITE;
    cairn_buffer *buffer =
        address ? cairn_buffer_at(std::bit_cast<const void *>(address)) : nullptr;
    TORCH_CHECK_VALUE(buffer || address == 0, subject(), "is an address in no live npu tensor");
    cairn_operand &operand = operands_.emplace_back(whole_operand(buffer, access));
    operand.tensor.offset =
        static_cast<int64_t>(address - std::bit_cast<uintptr_t>(cairn_buffer_address(buffer)));
    operand.tensor.shape[0] -= operand.tensor.offset;
}

} // namespace npu
