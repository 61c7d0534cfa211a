// The numbers that a training step's replay takes from the host: its optimisers' settings and
// counts of steps, and what Python's arithmetic makes of those.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_step_numbers(pybind11::module_ &module);

} // namespace npu
