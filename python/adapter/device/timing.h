// What users time their streams with: ranges in the timeline, and delays.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_timing(pybind11::module_ &module);

} // namespace npu
