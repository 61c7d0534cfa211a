// The native programs behind torch_npu's fused ops, which add their gradients in Python.
#pragma once

#include "adapter.h"

namespace npu {

// These ops have no CPU fallback, so a tensor that Cairn cannot express raises.
cairn_tensor need(const at::Tensor &tensor);

// The results of a call, as tensors and as views.
struct Made {
    Made(at::IntArrayRef sizes, at::ScalarType type);
    explicit Made(const at::Tensor &model) : Made(model.sizes(), model.scalar_type()) {}

    at::Tensor tensor;
    cairn_tensor view;
};

void register_fused_ops(torch::Library &library);

} // namespace npu
