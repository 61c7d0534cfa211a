// The "hccl" backend of torch.distributed.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_hccl(pybind11::module_ &module);

} // namespace npu
