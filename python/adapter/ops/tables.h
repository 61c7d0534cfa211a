// The tables of native ops. Each is defined beside its handlers, in a file of this folder.
#pragma once

#include "ops/call.h"

#include <vector>

namespace npu {

struct NativeOp {
    std::string overloads; // separated by spaces
    void (*handler)(Call &call);
    int option = 0;
};

using NativeOps = std::vector<NativeOp>;

// The three overloads that most ops have: name.overload, name_.overload and name.out_overload.
inline std::string with_variants(const std::string &name, const std::string &overload = "",
                                 const std::string &out_overload = "out") {
    std::string suffix = overload.empty() ? "" : "." + overload;
    return name + suffix + " " + name + "_" + suffix + " " + name + "." + out_overload + " ";
}

NativeOps elementwise_ops();
NativeOps activation_ops();
NativeOps loss_ops();
NativeOps mask_ops();
NativeOps weight_norm_ops();
NativeOps layout_ops();
NativeOps reduction_ops();
NativeOps index_ops();
NativeOps matmul_ops();
NativeOps convolution_ops();
NativeOps attention_ops();
NativeOps nn_ops();
NativeOps channel_norm_ops();
NativeOps pooling_ops();
NativeOps resizing_ops();
NativeOps random_ops();
NativeOps optimizer_ops();

// Defines the op that torch.compile's random ops are lowered to.
void register_seeded_draw(torch::Library &library);

} // namespace npu
