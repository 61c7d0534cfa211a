// What torch_cairn._serialization calls.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_saving(pybind11::module_ &module);

} // namespace npu
