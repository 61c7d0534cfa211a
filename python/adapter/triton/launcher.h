// A Python function that launches one of Triton's kernels. _C.pyi describes its arguments.
#pragma once

#include "adapter.h"

#include <cairn/private_triton.h>
#include <pybind11/pybind11.h>

#include <variant>
#include <vector>

namespace npu {

// A position among a call's arguments, or the positions that lead into nested tuples.
using TritonSlot = std::variant<size_t, std::vector<size_t>>;

pybind11::object make_triton_launcher(const cairn_triton_kernel &kernel,
                                      const std::vector<TritonSlot> &slots,
                                      const std::vector<int> &written_only, bool with_hooks);

} // namespace npu
