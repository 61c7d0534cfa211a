// Filling npu tensors from GGUF files.
#pragma once

#include "adapter.h"

#include <pybind11/pybind11.h>

namespace npu {

void define_gguf(pybind11::module_ &module);

} // namespace npu
