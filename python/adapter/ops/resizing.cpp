// Upsampling, padding and shuffles.
#include "ops/images.h"
#include "ops/tables.h"

#include <ATen/ops/constant_pad_nd_native.h>

namespace npu {
namespace {

// The two sizes, and the arguments from `next` on: any align_corners, and the scales.
cairn_interpolation interpolation_of(const Call &call, size_t next, at::IntArrayRef input,
                                     at::IntArrayRef output) {
    cairn_interpolation given = {call.option<cairn_interpolation_mode>(), false, {}};
    if (given.mode >= CAIRN_LINEAR)
        given.align_corners = call.flag(next++);
    size_t axes = call.inputs() - next;
    accept_if(input.size() == axes + 2 && output.size() == axes && input[1] > 0 && input[0] >= 0);
    for (size_t i = 0; i < axes; i++) {
        accept_if(input[2 + i] > 0 && output[i] > 0);
        given.scales[i] = call.has(next + i) && call.real(next + i) > 0 ? call.real(next + i) : 0;
    }
    return given;
}

// Some of the CPU's kernels for the nearest mode ignore the scale of an axis whose size stays or
// doubles, and the others never do.
void ignore_near_scales(cairn_interpolation &given, at::IntArrayRef input, at::IntArrayRef output) {
    for (size_t i = 0; given.mode == CAIRN_NEAREST && i < output.size(); i++)
        if (output[i] == input[2 + i] || output[i] == 2 * input[2 + i])
            given.scales[i] = 0;
}

bool takes_cpus_vector_kernel(const at::Tensor &input, at::IntArrayRef output) {
    bool is_deep = input.size(1) > 3;
    if (output.size() == 2)
        return (is_deep && input.is_contiguous(at::MemoryFormat::ChannelsLast)) ||
               output[0] + output[1] <= 128;
    return output.size() == 3 && is_deep && input.is_contiguous(at::MemoryFormat::ChannelsLast3d);
}

void upsample(Call &call) {
    const at::Tensor &tensor = call.tensor(0);
    at::DimVector sizes = call[1].toDimVector();
    cairn_interpolation given = interpolation_of(call, 2, tensor.sizes(), sizes);
    accept_if(tensor.is_floating_point() || tensor.scalar_type() == at::kByte);
    if (takes_cpus_vector_kernel(tensor, sizes))
        ignore_near_scales(given, tensor.sizes(), sizes);
    sizes.insert(sizes.begin(), {tensor.size(0), tensor.size(1)});
    cairn_tensor input = call.view(0);
    cairn_tensor out =
        output_in_format(call, 0, sizes, tensor.scalar_type(), tensor.suggest_memory_format());
    launched(cairn_interpolate(call.stream(), &out, &input, &given));
}

void upsample_backward(Call &call) {
    const at::Tensor &tensor = call.tensor(0);
    at::DimVector output = call[1].toDimVector();
    at::DimVector sizes = call[2].toDimVector();
    cairn_interpolation given = interpolation_of(call, 3, sizes, output);
    accept_if(tensor.dim() == std::ssize(sizes) && tensor.sizes().slice(2).equals(output));
    ignore_near_scales(given, sizes, output);
    cairn_tensor grad = call.view(0);
    bool keeps_format =
        given.mode != CAIRN_CUBIC && (tensor.dim() == 4 || given.mode == CAIRN_LINEAR);
    cairn_tensor result = output_in_format(call, 0, sizes, tensor.scalar_type(),
                                           keeps_format ? tensor.suggest_memory_format()
                                                        : at::MemoryFormat::Contiguous);
    launched(cairn_interpolate_backward(call.stream(), &result, &grad, &given));
}

// PyTorch's list has a pair of counts for each of the last axes, the last axis first.
struct PaddedShape {
    PaddedShape(const at::Tensor &input, at::IntArrayRef pairs)
        : sizes(input.sizes()), before(input.dim(), 0) {
        accept_if(pairs.size() % 2 == 0 && pairs.size() / 2 <= sizes.size());
        for (size_t i = 0; i < pairs.size(); i++) {
            size_t axis = sizes.size() - 1 - i / 2;
            accept_if(pairs[i] >= -INT32_MAX && pairs[i] <= INT32_MAX);
            sizes[axis] += pairs[i];
            before[axis] += i % 2 == 0 ? pairs[i] : 0;
        }
    }

    at::DimVector sizes, before;
};

// A row's option: the number of padded axes, and the mode times this.
constexpr int kPerPaddingMode = 4;

PaddedShape padded_image(const Call &call, size_t first) {
    int64_t axes = call.option<int>() % kPerPaddingMode;
    at::DimVector pairs = call[first + 1].toDimVector();
    accept_image(call.tensor(first), axes);
    accept_if(std::ssize(pairs) == 2 * axes && call.view(first).dtype != CAIRN_BOOL);
    PaddedShape padded(call.tensor(first), pairs);
    accept_if(*std::min_element(padded.sizes.end() - axes, padded.sizes.end()) > 0);
    return padded;
}

cairn_padding_mode padding_mode_of(const Call &call) {
    return static_cast<cairn_padding_mode>(call.option<int>() / kPerPaddingMode);
}

cairn_tensor padding_result(Call &call, at::IntArrayRef sizes, const at::Tensor &input) {
    return output_in_format(call, 0, sizes, input.scalar_type(), input.suggest_memory_format());
}

void pad_image(Call &call) {
    PaddedShape padded = padded_image(call, 0);
    cairn_tensor input = call.view(0);
    cairn_tensor out = padding_result(call, padded.sizes, call.tensor(0));
    launched(cairn_pad(call.stream(), &out, &input, padding_mode_of(call), padded.before.data(),
                       cairn_integer_value(0)));
}

void pad_image_backward(Call &call) {
    PaddedShape padded = padded_image(call, 1);
    const at::Tensor &input = call.tensor(1);
    cairn_tensor grad = call.view(0);
    accept_if(sizes_of(grad).equals(padded.sizes) && to_torch(grad.dtype) == input.scalar_type());
    cairn_tensor result = padding_result(call, input.sizes(), input);
    launched(cairn_pad_backward(call.stream(), &result, &grad, padding_mode_of(call),
                                padded.before.data()));
}

// PyTorch's own version is made of native ops too, but it first fills the whole output.
void pad_with_constant(Call &call) {
    const at::Tensor &tensor = call.tensor(0);
    at::DimVector pairs = call[1].toDimVector();
    if (pairs.empty() || std::ranges::min(pairs) < 0 || std::ranges::max(pairs) == 0 ||
        tensor.numel() == 0 || !to_cairn(tensor.scalar_type()))
        return call.set_result(0, at::native::constant_pad_nd(tensor, pairs, call.scalar(2)));
    PaddedShape padded(tensor, pairs);
    cairn_value value = value_within(call.scalar(2), tensor.scalar_type());
    cairn_tensor input = call.view(0);
    cairn_tensor out = output_in_format(call, 0, padded.sizes, tensor.scalar_type(),
                                        tensor.suggest_memory_format());
    launched(
        cairn_pad(call.stream(), &out, &input, CAIRN_PAD_CONSTANT, padded.before.data(), value));
}

// `option` says whether it is the inverse.
void shuffle_pixels(Call &call) {
    const at::Tensor &tensor = call.tensor(0);
    bool is_inverse = call.option<bool>();
    int64_t factor = call.integer(1);
    accept_if(tensor.dim() >= 3 && factor > 0 && factor <= INT16_MAX);
    at::DimVector sizes(tensor.sizes());
    int64_t *last = sizes.end() - 3;
    for (int i = 0; i < 3; i++) {
        int64_t ratio = i == 0 ? factor * factor : factor;
        bool grows = (i == 0) == is_inverse;
        accept_if(last[i] <= INT32_MAX && (grows || last[i] % ratio == 0));
        last[i] = grows ? last[i] * ratio : last[i] / ratio;
    }
    cairn_tensor input = call.view(0);
    cairn_tensor out =
        output_in_format(call, 0, sizes, tensor.scalar_type(), image_format(tensor, 2));
    launched(cairn_pixel_shuffle(call.stream(), &out, &input, factor, is_inverse));
}

void shuffle_channels(Call &call) {
    const at::Tensor &tensor = call.tensor(0);
    accept_if(tensor.dim() > 2);
    cairn_tensor input = call.view(0);
    cairn_tensor out = output_in_format(call, 0, tensor.sizes(), tensor.scalar_type(),
                                        tensor.suggest_memory_format());
    launched(cairn_channel_shuffle(call.stream(), &out, &input, call.integer(1)));
}

} // namespace

NativeOps resizing_ops() {
    NativeOps ops = {
        {"constant_pad_nd", pad_with_constant},
        {"pixel_shuffle", shuffle_pixels, false},
        {"pixel_unshuffle", shuffle_pixels, true},
        {"channel_shuffle", shuffle_channels},
    };
    for (const char *name : {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"})
        add_with_backward(ops, name, upsample, upsample_backward, CAIRN_LINEAR);
    add_with_backward(ops, "upsample_bicubic2d", upsample, upsample_backward, CAIRN_CUBIC);
    for (int axes : {1, 2, 3}) {
        std::string suffix = std::to_string(axes) + "d";
        add_with_backward(ops, "upsample_nearest" + suffix, upsample, upsample_backward,
                          CAIRN_NEAREST);
        add_with_backward(ops, "_upsample_nearest_exact" + suffix, upsample, upsample_backward,
                          CAIRN_NEAREST_EXACT);
        add_with_backward(ops, "reflection_pad" + suffix, pad_image, pad_image_backward,
                          axes + CAIRN_PAD_REFLECT * kPerPaddingMode);
        add_with_backward(ops, "replication_pad" + suffix, pad_image, pad_image_backward,
                          axes + CAIRN_PAD_REPLICATE * kPerPaddingMode);
    }
    return ops;
}

} // namespace npu
