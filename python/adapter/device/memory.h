// What torch.npu.memory calls, beyond torch.accelerator.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_memory(pybind11::module_ &module);

} // namespace npu
