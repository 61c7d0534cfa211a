// Model files: tracing a call for one, writing it, and running it.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_model_files(pybind11::module_ &module);

} // namespace npu
