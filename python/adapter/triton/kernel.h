// torch_cairn._C.TritonKernel: a module of Triton's IR that Cairn has translated.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_triton(pybind11::module_ &module);

} // namespace npu
