// Optimisers with fused=True, and GradScaler. The default optimisers come down to elementwise ops.
#include "device/errors.h"
#include "ops/call.h"
#include "ops/tables.h"

namespace npu {
namespace {

// Steps change parameters one by one, so all are validated first: it is too late to decline
// afterwards.
class StepLists {
public:
    // The first `count` arguments are lists with a tensor for each parameter, or empty.
    StepLists(const Call &call, size_t count, size_t shaped) : call_(call) {
        for (size_t list = 0; list < count; list++) {
            at::ArrayRef<c10::IValue> tensors = call[list].toListRef();
            accept_if(tensors.size() == size() || (tensors.empty() && list > 1));
            for (size_t i = 0; i < tensors.size(); i++) {
                const at::Tensor &tensor = tensors[i].toTensor();
                view_of(tensor);
                accept_if(
                    tensor.is_floating_point() &&
                    (list < shaped ? tensor.sizes() == at(0, i).sizes() : tensor.numel() == 1));
            }
        }
    }

    size_t size() const { return call_[0].toListRef().size(); }

    OptionalView view(size_t list, size_t i) const {
        return call_[list].toListRef().empty() ? OptionalView() : OptionalView(at(list, i));
    }

private:
    const at::Tensor &at(size_t list, size_t i) const {
        return call_[list].toListRef()[i].toTensor();
    }

    const Call &call_;
};

// What both optimisers share. grad_scale and found_inf are the last two arguments.
class StepSettings {
public:
    StepSettings(const Call &call, size_t rate, size_t decay, size_t maximize)
        : scale_(call.optional_view(call.inputs() - 2)),
          skip_(call.optional_view(call.inputs() - 1)) {
        if (call[rate].isTensor() && !call.tensor(rate).is_cpu()) {
            rate_ = call.optional_view(rate);
            step_.learning_rate = cairn_tensor_value(rate_.get());
        } else {
            step_.learning_rate = cairn_real_value(
                call[rate].isTensor() ? call.tensor(rate).item().toDouble() : call.real(rate));
        }
        step_.weight_decay = call.real(decay);
        step_.maximize = call.flag(maximize);
        step_.grad_scale = scale_.get();
        step_.skip = skip_.get();
    }

    const cairn_step *of(const StepLists &lists, size_t i) {
        parameter_ = lists.view(0, i);
        grad_ = lists.view(1, i);
        step_.parameter = parameter_.get();
        step_.grad = grad_.get();
        return &step_;
    }

private:
    OptionalView scale_, skip_, rate_, parameter_, grad_;
    cairn_step step_ = {};
};

void fused_adam(Call &call) {
    StepLists lists(call, 6, 5);
    StepSettings settings(call, 6, 9, 12);
    for (size_t i = 0; i < lists.size(); i++) {
        OptionalView mean = lists.view(2, i);
        OptionalView variance = lists.view(3, i);
        OptionalView peak = call.flag(11) ? lists.view(4, i) : OptionalView();
        OptionalView count = lists.view(5, i);
        accept_if(count.get() && (peak.get() || !call.flag(11)));
        cairn_adam adam = {
            mean.get(),   variance.get(), peak.get(),    cairn_tensor_value(count.get()),
            call.real(7), call.real(8),   call.real(10), call.option<bool>()};
        check(cairn_adam_step(call.stream(), settings.of(lists, i), &adam));
    }
}

void fused_sgd(Call &call) {
    StepLists lists(call, 3, 3);
    StepSettings settings(call, 5, 3, 8);
    for (size_t i = 0; i < lists.size(); i++) {
        OptionalView velocity = lists.view(2, i);
        cairn_sgd sgd = {velocity.get(), call.real(4), call.real(6), call.flag(7), call.flag(9)};
        check(cairn_sgd_step(call.stream(), settings.of(lists, i), &sgd));
    }
}

void unscale(Call &call) {
    std::vector<cairn_tensor> grads;
    for (const c10::IValue &element : call[0].toListRef()) {
        const at::Tensor &grad = element.toTensor();
        cairn_tensor view = view_of(grad);
        // The order of the elements does not matter, and that of memory is the fastest.
        if (grad.is_non_overlapping_and_dense())
            view = {view.buffer, view.offset, view.dtype, 1, {grad.numel()}, {1}};
        grads.push_back(view);
    }
    cairn_tensor found = call.view(1);
    cairn_tensor factor = call.view(2);
    launched(cairn_unscale(call.stream(), grads.data(), static_cast<int>(grads.size()), &found,
                           &factor));
}

void update_scale(Call &call) {
    cairn_tensor scale = call.use_given_output(0);
    cairn_tensor streak = call.view(1);
    cairn_tensor found = call.view(2);
    launched(cairn_update_scale(call.stream(), &scale, &streak, &found, call.real(3), call.real(4),
                                call.integer(5)));
}

} // namespace

NativeOps optimizer_ops() {
    return {
        {"_fused_adam_ _fused_adam_.tensor_lr", fused_adam, false},
        {"_fused_adamw_ _fused_adamw_.tensor_lr", fused_adam, true},
        {"_fused_sgd_ _fused_sgd_.tensor_lr", fused_sgd},
        {"_amp_foreach_non_finite_check_and_unscale_", unscale},
        {"_amp_update_scale_", update_scale},
    };
}

} // namespace npu
