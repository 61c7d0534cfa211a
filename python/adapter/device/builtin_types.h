// Changes to PyTorch's builtin types, such as torch.Event. Python cannot assign to them, and a
// subclass will not do: PyTorch's methods refuse its instances, and Dynamo does not know it.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_builtin_types(pybind11::module_ &module);

} // namespace npu
