// What the ops on images share: PyTorch's memory formats, and samples with no batch axis.
#pragma once

#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

namespace npu {

inline cairn_tensor output_in_format(Call &call, size_t k, at::IntArrayRef sizes,
                                     at::ScalarType type, at::MemoryFormat format) {
    std::vector<int64_t> strides;
    if (format == at::MemoryFormat::ChannelsLast)
        strides = c10::get_channels_last_strides_2d(sizes);
    else if (format == at::MemoryFormat::ChannelsLast3d)
        strides = c10::get_channels_last_strides_3d(sizes);
    return call.output(k, sizes, type, strides);
}

// Declines unless the tensor has channels and so many spatial axes, none of them empty. The batch
// axis may be missing.
inline void accept_image(const at::Tensor &tensor, int64_t axes) {
    accept_if(tensor.dim() == axes + 1 || tensor.dim() == axes + 2);
    for (int64_t size : tensor.sizes().slice(tensor.dim() - axes - 1))
        accept_if(size > 0);
}

// Channels-last is a format of batches only.
inline at::MemoryFormat image_format(const at::Tensor &tensor, int64_t axes) {
    return tensor.dim() == axes + 2 ? tensor.suggest_memory_format() : at::MemoryFormat::Contiguous;
}

// Adds rows for name, name_backward, and their overloads that take an output.
inline void add_with_backward(NativeOps &ops, const std::string &name, void (*forward)(Call &),
                              void (*backward)(Call &), int option) {
    ops.push_back({name + " " + name + ".out", forward, option});
    ops.push_back({name + "_backward " + name + "_backward.grad_input", backward, option});
}

} // namespace npu
