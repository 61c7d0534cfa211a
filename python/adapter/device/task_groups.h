// Task groups, their updates, and external events.
#pragma once

#include <pybind11/pybind11.h>

namespace npu {

void define_task_groups(pybind11::module_ &module);

} // namespace npu
