// Softmax, layer and RMS norm, and losses.
#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>

#include <cfloat>

namespace npu {
namespace {

void softmax(Call &call) {
    bool is_number = call.tensor(0).dim() == 0;
    cairn_tensor input = as_batch(call.view(0), is_number);
    int axis = axis_of(call.integer(1), input);
    at::ScalarType type = to_torch(input.dtype);
    // The last argument is half_to_float, which the CPU refuses, or a dtype to convert to first.
    if (call.has(2) && !call[2].isBool()) {
        accept_if(c10::promoteTypes(type, call[2].toScalarType()) == call[2].toScalarType());
        type = call[2].toScalarType();
    } else if (call.has(2) && call.flag(2)) {
        type = at::kFloat;
    }
    cairn_tensor out = as_batch(call.output(0, call.tensor(0).sizes(), type), is_number);
    launched(cairn_softmax(call.stream(), call.option<cairn_softmax_kind>(), &out, &input, axis));
}

void softmax_backward(Call &call) {
    bool is_number = call.tensor(0).dim() == 0;
    cairn_tensor grad = as_batch(call.view(0), is_number);
    cairn_tensor out = as_batch(call.view(1), is_number);
    int axis = axis_of(call.integer(2), grad);
    bool half_to_float = grad.dtype == CAIRN_FLOAT32 && call[3].toScalarType() == at::kHalf;
    at::ScalarType type = half_to_float ? at::kHalf : to_torch(grad.dtype);
    cairn_tensor result = as_batch(call.output(0, call.tensor(0).sizes(), type), is_number);
    launched(cairn_softmax_backward(call.stream(), call.option<cairn_softmax_kind>(), &result,
                                    &grad, &out, axis));
}

// The input, the normalised shape in the argument after it, and the parameters.
struct NormInputs {
    NormInputs(const Call &call, size_t first, OptionalView given_weight, OptionalView given_bias)
        : input(call.view(first)), shape(call[first + 1].toDimVector()), weight(given_weight),
          bias(given_bias), rows(sizes_of(input)) {
        int axes = static_cast<int>(shape.size());
        accept_if(axes >= 1 && axes <= input.rank &&
                  sizes_of(input).slice(input.rank - axes).equals(shape) &&
                  c10::multiply_integers(shape) > 0);
        for (const cairn_tensor *parameter : {weight.get(), bias.get()})
            accept_if(!parameter || parameter->dtype == input.dtype ||
                      to_torch(parameter->dtype) == statistics_type());
        std::fill(rows.end() - axes, rows.end(), 1);
        norm = {&input, weight.get(), bias.get(), axes, 0, nullptr, nullptr};
    }

    at::ScalarType type() const { return to_torch(input.dtype); }
    at::ScalarType statistics_type() const {
        return input.dtype == CAIRN_FLOAT64 ? at::kDouble : at::kFloat;
    }

    OptionalView gradient(Call &call, size_t k, size_t wanted, const cairn_tensor *of) const {
        if (!of || !call[wanted].toListRef()[k].toBool())
            return {};
        return OptionalView(call.output(k, sizes_of(*of), to_torch(of->dtype)));
    }

    cairn_tensor input;
    at::DimVector shape;
    OptionalView weight, bias;
    at::DimVector rows;
    cairn_norm norm;
};

// Statistics are float32 for 16-bit inputs, as on CUDA. `option` says whether to centre.
void normalise(Call &call) {
    bool centred = call.option<bool>();
    size_t epsilon = call.inputs() - 1;
    NormInputs in(call, 0, call.optional_view(2), centred ? call.optional_view(3) : OptionalView());
    cairn_tensor out = call.output(0, sizes_of(in.input), in.type());
    OptionalView mean;
    if (centred)
        mean = OptionalView(call.output(1, in.rows, in.statistics_type()));
    cairn_tensor rstd = call.output(1 + centred, in.rows, in.statistics_type());
    double least = in.type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
    in.norm.epsilon = call.has(epsilon) ? call.real(epsilon) : least;
    in.norm.mean = mean.get();
    in.norm.rstd = &rstd;
    launched(cairn_norm_forward(call.stream(), &out, &in.norm));
}

void normalise_backward(Call &call) {
    bool centred = call.option<bool>();
    size_t wanted = call.inputs() - 1;
    NormInputs in(call, 1, call.optional_view(4 + centred),
                  centred ? call.optional_view(6) : OptionalView());
    cairn_tensor grad = call.view(0);
    OptionalView mean = centred ? call.optional_view(3) : OptionalView();
    cairn_tensor rstd = call.view(3 + centred);
    in.norm.mean = mean.get();
    in.norm.rstd = &rstd;
    launched(cairn_norm_backward(call.stream(), in.gradient(call, 0, wanted, &in.input).get(),
                                 in.gradient(call, 1, wanted, in.weight.get()).get(),
                                 in.gradient(call, 2, wanted, in.bias.get()).get(), &grad,
                                 &in.norm));
}

// The arguments (input, target, weight, reduction, ignore_index), from `first` on. `option` is the
// input's rank, with its batch axis.
struct LossInputs {
    LossInputs(const Call &call, size_t first)
        : unbatched(call.tensor(first).dim() == 1), input(as_batch(call.view(first), unbatched)),
          target(as_batch(call.view(first + 1), unbatched)), weight(call.optional_view(first + 2)) {
        int64_t reduction = call.integer(first + 3);
        accept_if(input.rank == call.option<int>() &&
                  (!weight.get() || weight.get()->dtype == input.dtype));
        accept_if(reduction >= at::Reduction::None && reduction <= at::Reduction::Sum);
        static_assert(CAIRN_LOSS_MEAN == +at::Reduction::Mean &&
                      CAIRN_LOSS_SUM == +at::Reduction::Sum);
        entropy = {&input,
                   &target,
                   weight.get(),
                   true,
                   call.integer(first + 4),
                   static_cast<cairn_loss_reduction>(reduction),
                   &total_weight};
    }

    bool per_row() const { return entropy.reduction == CAIRN_LOSS_NONE; }

    bool unbatched;
    cairn_tensor input, target, total_weight = {};
    OptionalView weight;
    cairn_cross_entropy entropy;
};

void nll_loss(Call &call) {
    LossInputs in(call, 0);
    at::ScalarType type = to_torch(in.input.dtype);
    cairn_tensor loss = call.output(
        0, in.per_row() && !in.unbatched ? sizes_of(in.target) : at::IntArrayRef(), type);
    loss = as_batch(loss, in.per_row() && in.unbatched);
    in.total_weight = call.output(1, {}, type);
    launched(cairn_cross_entropy_forward(call.stream(), &loss, &in.entropy));
}

void nll_loss_backward(Call &call) {
    LossInputs in(call, 1);
    cairn_tensor grad = as_batch(call.view(0), in.per_row() && in.unbatched);
    in.total_weight = call.view(6);
    const at::Tensor &input = call.tensor(1);
    // Only for images does the CPU's gradient keep the input's layout.
    cairn_tensor result =
        input.dim() > 2
            ? call.output_like(0, input, input.scalar_type())
            : as_batch(call.output(0, input.sizes(), input.scalar_type()), in.unbatched);
    launched(cairn_cross_entropy_backward(call.stream(), &result, &grad, &in.entropy));
}

} // namespace

NativeOps nn_ops() {
    return {
        {"_softmax _softmax.out", softmax, CAIRN_SOFTMAX},
        {"_log_softmax _log_softmax.out", softmax, CAIRN_LOG_SOFTMAX},
        {"_safe_softmax", softmax, CAIRN_SAFE_SOFTMAX},
        {"_softmax_backward_data _softmax_backward_data.out", softmax_backward, CAIRN_SOFTMAX},
        {"_log_softmax_backward_data _log_softmax_backward_data.out", softmax_backward,
         CAIRN_LOG_SOFTMAX},
        {"native_layer_norm", normalise, true},
        {"native_layer_norm_backward", normalise_backward, true},
        {"_fused_rms_norm", normalise, false},
        {"_fused_rms_norm_backward", normalise_backward, false},
        {"nll_loss_forward nll_loss_forward.output", nll_loss, 2},
        {"nll_loss_backward nll_loss_backward.grad_input", nll_loss_backward, 2},
        {"nll_loss2d_forward nll_loss2d_forward.output", nll_loss, 4},
        {"nll_loss2d_backward nll_loss2d_backward.grad_input", nll_loss_backward, 4},
    };
}

} // namespace npu
