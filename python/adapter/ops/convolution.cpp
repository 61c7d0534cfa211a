// Convolution and its gradients.

#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/TracerMode.h>
#include <ATen/ops/_convolution.h>

namespace npu {
namespace {

bool suggests_channels_last(const at::Tensor &tensor) {
    return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

// The input and the weight, and the six settings from argument `first` on.
struct ConvolutionInputs {
    ConvolutionInputs(const Call &call, size_t tensors, size_t first)
        : input(call.view(tensors)), weight(call.view(tensors + 1)), sizes(sizes_of(input)) {
        int axes = input.rank - 2;
        // PyTorch has its own rules for tensors that are empty other than by their batch.
        accept_if(axes >= 1 && axes <= 3 && weight.rank == input.rank &&
                  call.tensor(tensors + 1).numel() > 0 &&
                  c10::multiply_integers(sizes_of(input).slice(1)) > 0);
        auto expand = [&](size_t i, int64_t *values) {
            at::DimVector given = call[i].toDimVector();
            accept_if(given.size() == 1 || std::cmp_equal(given.size(), axes));
            for (int axis = 0; axis < axes; axis++) {
                values[axis] = given[given.size() == 1 ? 0 : axis];
                accept_if(values[axis] >= 0 && values[axis] <= INT32_MAX);
            }
        };
        std::array<int64_t, 3> extra = {};
        expand(first, how.stride);
        expand(first + 1, how.padding);
        expand(first + 2, how.dilation);
        expand(first + 4, extra.data());
        how.transposed = call.flag(first + 3);
        how.groups = call.integer(first + 5);
        accept_if(how.groups > 0 && how.groups <= weight.shape[0]);
        sizes[1] = how.transposed ? weight.shape[1] * how.groups : weight.shape[0];
        for (int axis = 0; axis < axes; axis++)
            sizes[2 + axis] = output_size(axis, extra[axis]);
        // As on the CPU, which gives one dimension a second and makes its input contiguous.
        const at::Tensor &filters = call.tensor(tensors + 1);
        is_channels_last =
            axes == 1
                ? filters.stride(2) > 1 && suggests_channels_last(filters.unsqueeze(2))
                : suggests_channels_last(filters) || suggests_channels_last(call.tensor(tensors));
    }

    int64_t output_size(int axis, int64_t extra) const {
        int64_t size = input.shape[2 + axis];
        accept_if(how.stride[axis] > 0 && std::max(size, weight.shape[2 + axis]) <= INT32_MAX);
        int64_t span =
            (weight.shape[2 + axis] - 1) * how.dilation[axis] + 1 - 2 * how.padding[axis];
        int64_t result = how.transposed ? (size - 1) * how.stride[axis] + span + extra
                                        : (size - span + how.stride[axis]) / how.stride[axis];
        accept_if(result > 0 &&
                  (!how.transposed || extra < std::max(how.stride[axis], how.dilation[axis])));
        return result;
    }

    cairn_tensor output(Call &call, size_t k, at::IntArrayRef shape) const {
        std::vector<int64_t> strides(is_channels_last ? shape.size() : 0, 1);
        int64_t stride = shape[1];
        for (size_t axis = strides.size(); axis-- > 0; stride *= axis == 1 ? 1 : shape[axis])
            strides[axis] = axis == 1 ? 1 : stride;
        return call.output(k, shape, to_torch(input.dtype), strides);
    }

    cairn_tensor input, weight;
    at::DimVector sizes; // of the output
    cairn_convolution how = {};
    bool is_channels_last = false;
};

void convolution_forward(Call &call) {
    ConvolutionInputs in(call, 0, 3);
    in.how.allows_winograd = cairn_is_optimizing();
    cairn_tensor out = in.output(call, 0, in.sizes);
    launched(cairn_convolution_forward(call.stream(), &out, &in.input, &in.weight,
                                       call.optional_view(2).get(), &in.how));
}

// torch.jit.trace passes over this op, and records the _convolution that it calls.
void traceable_convolution(Call &call) {
    if (!at::tracer::impl::is_dispatch_enabled())
        return convolution_forward(call);
    call.set_result(0, at::_convolution(call.tensor(0), call.tensor(1),
                                        call[2].toOptional<at::Tensor>(), call[3].toDimVector(),
                                        call[4].toDimVector(), call[5].toDimVector(), call.flag(6),
                                        call[7].toDimVector(), call.integer(8), false, false, true,
                                        true));
}

void convolution_gradients(Call &call) {
    ConvolutionInputs in(call, 1, 4);
    cairn_tensor grad = call.view(0);
    accept_if(sizes_of(grad).equals(in.sizes));
    auto wanted = call[10].to<std::array<bool, 3>>();
    std::array<OptionalView, 3> grads;
    if (wanted[0])
        grads[0] = OptionalView(in.output(call, 0, sizes_of(in.input)));
    if (wanted[1])
        grads[1] = OptionalView(in.output(call, 1, sizes_of(in.weight)));
    if (wanted[2])
        grads[2] = OptionalView(call.output(2, {in.sizes[1]}, to_torch(in.input.dtype)));
    launched(cairn_convolution_backward(call.stream(), grads[0].get(), grads[1].get(),
                                        grads[2].get(), &grad, &in.input, &in.weight, &in.how));
}

} // namespace

NativeOps convolution_ops() {
    return {
        {"convolution", traceable_convolution},
        {"_convolution", convolution_forward},
        {"convolution_backward", convolution_gradients},
    };
}

} // namespace npu
