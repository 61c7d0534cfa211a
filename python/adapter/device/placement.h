// What torch.npu.placement calls.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_placement(pybind11::module_ &module);

} // namespace npu
