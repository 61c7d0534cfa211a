// torch.Generator("npu").
#pragma once

#include "adapter.h"

namespace npu {

const at::Generator &default_generator();
at::Generator new_generator();

// The default generator's state when none is given.
std::shared_ptr<cairn_generator> state_of(const std::optional<at::Generator> &generator);

} // namespace npu
