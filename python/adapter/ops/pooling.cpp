// Max, average and adaptive pooling.
#include "ops/pooling.h"

#include "ops/images.h"
#include "ops/tables.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/max_pool1d_ops.h>
#include <ATen/ops/max_pool1d_with_indices_ops.h>
#include <ATen/ops/max_pool2d_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>
#include <ATen/ops/max_pool3d_ops.h>
#include <ATen/ops/max_pool3d_with_indices_ops.h>

namespace npu {
namespace {

// A row's option: the number of spatial axes, and these.
enum PoolingFlag { kPooledAxes = 3, kAverages = 4, kAdapts = 8, kGivesIndices = 16 };

// The input in argument `first`, and what the arguments after it say.
struct PoolingInputs {
    PoolingInputs(const Call &call, size_t first)
        : flags(call.option<int>()), axes(flags & kPooledAxes), input(call.tensor(first)),
          sizes(input.sizes()) {
        accept_image(input, axes);
        pooling.kind = flags & kAverages ? CAIRN_AVERAGE_POOLING : CAIRN_MAX_POOLING;
        pooling.is_adaptive = flags & kAdapts;
        if (!pooling.is_adaptive)
            read_windows(call, first + 1);
    }

    // A list has a number for each axis, or one for all.
    void read_list(at::IntArrayRef list, int64_t *numbers, int64_t least) const {
        accept_if(list.size() == 1 || std::ssize(list) == axes);
        for (int64_t i = 0; i < axes; i++) {
            numbers[i] = list[list.size() == 1 ? 0 : i];
            accept_if(numbers[i] >= least && numbers[i] <= INT32_MAX);
        }
    }

    void read_windows(const Call &call, size_t next) {
        bool averages = flags & kAverages;
        at::DimVector taps = call[next++].toDimVector();
        at::DimVector stride = call[next++].toDimVector();
        read_list(taps, pooling.taps, 1);
        read_list(stride.empty() ? taps : stride, pooling.stride, 1);
        read_list(call[next++].toDimVector(), pooling.padding, 0);
        read_list(averages ? at::DimVector{1} : call[next++].toDimVector(), pooling.dilation, 1);
        bool rounds_up = call.flag(next++);
        if (averages) {
            pooling.counts_padding = call.flag(next++);
            pooling.divisor = call.has(next) ? call.integer(next) : 0;
            accept_if(!call.has(next) || pooling.divisor != 0);
        }
        for (int64_t i = 0; i < axes; i++) {
            int64_t &size = sizes[input.dim() - axes + i];
            accept_if(!averages || axes < 3 || size >= pooling.taps[i]);
            size = count_windows(i, size, rounds_up);
        }
    }

    // Rounding up adds no window that starts after the input.
    int64_t count_windows(int64_t i, int64_t size, bool rounds_up) const {
        int64_t stride = pooling.stride[i];
        int64_t padding = pooling.padding[i];
        int64_t slack = size + 2 * padding - (pooling.taps[i] - 1) * pooling.dilation[i] - 1 +
                        (rounds_up ? stride - 1 : 0);
        accept_if(padding <= pooling.taps[i] / 2 && slack >= 0);
        int64_t last = slack / stride;
        return last + !(rounds_up && last * stride >= size + padding);
    }

    // In three dimensions, only the CPU's max pooling keeps channels last.
    at::MemoryFormat format() const {
        bool keeps = axes == 2 || !(flags & (kAverages | kAdapts));
        return keeps ? image_format(input, axes) : at::MemoryFormat::Contiguous;
    }

    cairn_tensor batched(cairn_tensor view) const {
        if (view.rank == axes + 1) {
            std::copy_backward(view.shape, view.shape + view.rank, view.shape + view.rank + 1);
            std::copy_backward(view.strides, view.strides + view.rank,
                               view.strides + view.rank + 1);
            view.shape[0] = 1;
            view.rank++;
        }
        return view;
    }

    cairn_tensor output(Call &call, size_t k, at::IntArrayRef shape, at::ScalarType type) const {
        return batched(output_in_format(call, k, shape, type, format()));
    }

    int flags;
    int64_t axes;
    const at::Tensor &input;
    at::DimVector sizes; // of the output
    cairn_pooling pooling = {};
};

void pool(Call &call) {
    PoolingInputs in(call, 0);
    if (in.pooling.is_adaptive) {
        at::DimVector wanted = call[1].toDimVector();
        accept_if(std::ssize(wanted) == in.axes && std::ranges::min(wanted) > 0);
        std::ranges::copy(wanted, in.sizes.end() - in.axes);
    }
    cairn_tensor input = in.batched(call.view(0));
    cairn_tensor out = in.output(call, 0, in.sizes, in.input.scalar_type());
    OptionalView indices;
    if (in.flags & kGivesIndices)
        indices = OptionalView(in.output(call, 1, in.sizes, at::kLong));
    in.pooling.indices = indices.get();
    launched(cairn_pooling_forward(call.stream(), &out, &input, &in.pooling));
}

void pool_backward(Call &call) {
    PoolingInputs in(call, 1);
    const at::Tensor &given = call.tensor(0);
    accept_if(given.dim() == in.input.dim() &&
              (in.pooling.is_adaptive || given.sizes().equals(in.sizes)));
    cairn_tensor grad = in.batched(call.view(0));
    OptionalView indices;
    if (!(in.flags & kAverages))
        indices = OptionalView(in.batched(call.view(call.inputs() - 1)));
    in.pooling.indices = indices.get();
    cairn_tensor result = in.output(call, 0, in.input.sizes(), to_torch(call.view(1).dtype));
    launched(cairn_pooling_backward(call.stream(), &result, &grad, &in.pooling));
}

// A subclass or a mode may record the op for a later gradient, so it sees what it does elsewhere.
template <class Plain, class WithIndices>
at::Tensor max_pool(c10::DispatchKeySet keys, const at::Tensor &input, at::IntArrayRef taps,
                    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                    bool rounds_up) {
    if ((input.requires_grad() && c10::GradMode::is_enabled()) || input._fw_grad(0).defined() ||
        at::isTensorSubclassLike(input))
        return std::get<0>(WithIndices::call(input, taps, stride, padding, dilation, rounds_up));
    return Plain::redispatch(keys & c10::after_autograd_keyset, input, taps, stride, padding,
                             dilation, rounds_up);
}

} // namespace

void register_max_pooling(torch::Library &autograd) {
    namespace ops = at::_ops;
    autograd.impl("max_pool1d", max_pool<ops::max_pool1d, ops::max_pool1d_with_indices>);
    autograd.impl("max_pool2d", max_pool<ops::max_pool2d, ops::max_pool2d_with_indices>);
    autograd.impl("max_pool3d", max_pool<ops::max_pool3d, ops::max_pool3d_with_indices>);
}

NativeOps pooling_ops() {
    NativeOps ops = {
        {"max_pool1d", pool, 1},
        {"max_pool2d", pool, 2},
        {"max_pool3d", pool, 3},
        {"_adaptive_avg_pool2d adaptive_avg_pool2d.out", pool, 2 | kAverages | kAdapts},
        {"_adaptive_avg_pool3d adaptive_avg_pool3d.out", pool, 3 | kAverages | kAdapts},
        {"_adaptive_avg_pool2d_backward", pool_backward, 2 | kAverages | kAdapts},
        {"_adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward.grad_input", pool_backward,
         3 | kAverages | kAdapts},
    };
    for (int axes : {2, 3}) {
        std::string suffix = "_pool" + std::to_string(axes) + "d";
        add_with_backward(ops, "max" + suffix + "_with_indices", pool, pool_backward,
                          axes | kGivesIndices);
        add_with_backward(ops, "avg" + suffix, pool, pool_backward, axes | kAverages);
        add_with_backward(ops, "adaptive_max" + suffix, pool, pool_backward,
                          axes | kAdapts | kGivesIndices);
    }
    return ops;
}

} // namespace npu
