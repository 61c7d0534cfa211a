// The graphs behind torch.npu.NPUGraph and torch.accelerator.Graph.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void register_graphs();
void define_graphs(pybind11::module_ &module);

} // namespace npu
