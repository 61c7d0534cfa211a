// Losses that compare each element with its own target.
#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/core/Reduction.h>

namespace npu {
namespace {

// The arguments from the input on: the target, any weights, the reduction and any delta.
class PointwiseLossInputs {
public:
    PointwiseLossInputs(const Call &call, size_t first)
        : input_(call.view(first)), target_(call.view(first + 1)) {
        auto kind = call.option<cairn_loss_kind>();
        size_t next = first + 2;
        if (kind == CAIRN_BCE_LOSS || kind == CAIRN_BCE_WITH_LOGITS_LOSS)
            weight_ = call.optional_view(next++);
        if (kind == CAIRN_BCE_WITH_LOGITS_LOSS)
            positive_weight_ = call.optional_view(next++);
        accept_if(kind != CAIRN_BCE_LOSS || input_.dtype == target_.dtype, {"dtype"});
        int64_t reduction = call.integer(next++);
        accept_if(reduction >= 0 && reduction < at::Reduction::END);
        loss = {kind,
                &input_,
                &target_,
                weight_.get(),
                positive_weight_.get(),
                call.has(next) ? call.real(next) : 0,
                reduction == at::Reduction::None   ? CAIRN_LOSS_NONE
                : reduction == at::Reduction::Mean ? CAIRN_LOSS_MEAN
                                                   : CAIRN_LOSS_SUM};
    }

    PointwiseLossInputs(const PointwiseLossInputs &) = delete;
    PointwiseLossInputs &operator=(const PointwiseLossInputs &) = delete;

    cairn_pointwise_loss loss;

private:
    cairn_tensor input_, target_;
    OptionalView weight_, positive_weight_;
};

// The layout that PyTorch's elementwise ops give the two, in this order.
cairn_tensor layout_for(const cairn_tensor *first, const cairn_tensor *second) {
    const std::array pair = {cairn_tensor_value(first), cairn_tensor_value(second)};
    cairn_tensor layout;
    launched(cairn_map_describe(CAIRN_SUB, pair.data(), pair.size(), &layout));
    return layout;
}

// Binary cross entropy with logits works in place on a tensor like the target; Huber and the plain
// one write a tensor like the input; the rest promote the two.
cairn_tensor result_layout(const cairn_pointwise_loss &loss) {
    if (loss.kind == CAIRN_BCE_WITH_LOGITS_LOSS)
        return layout_for(loss.target, loss.target);
    bool follows_input = loss.kind == CAIRN_HUBER_LOSS || loss.kind == CAIRN_BCE_LOSS;
    return layout_for(loss.input, follows_input ? loss.input : loss.target);
}

void pointwise_loss(Call &call) {
    PointwiseLossInputs in(call, 0);
    cairn_tensor out = result_layout(in.loss);
    if (in.loss.reduction != CAIRN_LOSS_NONE)
        out.rank = 0;
    out = call.output(0, sizes_of(out), to_torch(out.dtype),
                      {out.strides, static_cast<size_t>(out.rank)});
    launched(cairn_pointwise_loss_forward(call.stream(), &out, &in.loss));
}

void pointwise_loss_backward(Call &call) {
    PointwiseLossInputs in(call, 1);
    cairn_tensor grad = call.view(0);
    const at::Tensor &input = call.tensor(1);
    cairn_tensor out = in.loss.kind == CAIRN_BCE_LOSS
                           ? call.output_like(0, input, input.scalar_type())
                           : call.output(0, input.sizes(), input.scalar_type());
    launched(cairn_pointwise_loss_backward(call.stream(), &out, &grad, &in.loss));
}

} // namespace

NativeOps loss_ops() {
    return {
        {"mse_loss mse_loss.out", pointwise_loss, CAIRN_MSE_LOSS},
        {"smooth_l1_loss smooth_l1_loss.out", pointwise_loss, CAIRN_SMOOTH_L1_LOSS},
        {"huber_loss huber_loss.out", pointwise_loss, CAIRN_HUBER_LOSS},
        {"binary_cross_entropy binary_cross_entropy.out", pointwise_loss, CAIRN_BCE_LOSS},
        {"binary_cross_entropy_with_logits", pointwise_loss, CAIRN_BCE_WITH_LOGITS_LOSS},
        {"mse_loss_backward mse_loss_backward.grad_input", pointwise_loss_backward, CAIRN_MSE_LOSS},
        {"smooth_l1_loss_backward smooth_l1_loss_backward.grad_input", pointwise_loss_backward,
         CAIRN_SMOOTH_L1_LOSS},
        {"huber_loss_backward huber_loss_backward.out", pointwise_loss_backward, CAIRN_HUBER_LOSS},
        {"binary_cross_entropy_backward binary_cross_entropy_backward.grad_input",
         pointwise_loss_backward, CAIRN_BCE_LOSS},
    };
}

} // namespace npu
