// A launch's Python arguments, as the operands and scalars of one of Triton's kernels.
#pragma once

#include "adapter.h"

#include <c10/util/SmallVector.h>
#include <cairn/private_triton.h>
#include <pybind11/pybind11.h>

namespace npu {

// It needs the GIL, except to dispatch. The values that are added must outlive it.
class TritonArguments {
public:
    explicit TritonArguments(const char *kernel_name) : kernel_name_(kernel_name) {}

    // Raises if the value does not suit the parameter.
    void add(const cairn_triton_parameter &parameter, PyObject *value);

    // That of the tensors, if any is on a device.
    std::optional<c10::Device> device() const { return device_; }

    cairn_status dispatch(cairn_stream *stream, const cairn_triton_kernel &kernel,
                          const int32_t *grid) const;

private:
    uint64_t integer_bits(PyObject *value) const;
    uint64_t float_bits(PyObject *value) const;
    void add_pointer(PyObject *value);
    void add_tensor(const at::Tensor &tensor);
    void add_address(uint64_t address);

    // The start of a message about the argument that is being added.
    std::string subject() const;

    const char *kernel_name_;
    const cairn_triton_parameter *parameter_ = nullptr;
    std::optional<c10::Device> device_;
    c10::SmallVector<cairn_operand, 16> operands_;
    c10::SmallVector<uint64_t, 32> scalars_;
    c10::SmallVector<at::Tensor, 2> bases_; // of wrappers, which may make them on demand
};

} // namespace npu
