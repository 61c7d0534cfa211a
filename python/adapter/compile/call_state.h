// What an optimised call reads before each replay. In Python it would cost as much as a small
// model's whole step.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_call_state(pybind11::module_ &module);

} // namespace npu
