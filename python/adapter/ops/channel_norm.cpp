// Batch norm and group norm. PyTorch makes instance norm of batch norm.
#include "ops/images.h"
#include "ops/tables.h"

namespace npu {
namespace {

// The input and the tensors that have an element for each channel. All of those have the input's
// dtype, or float32 beside a 16-bit input.
struct ChannelInputs {
    ChannelInputs(const Call &call, size_t first)
        : tensor(call.tensor(first)), input(call.view(first)), type(tensor.scalar_type()) {
        accept_if(input.rank >= 2);
        norm.input = &input;
    }
    ChannelInputs(const ChannelInputs &) = delete;
    ChannelInputs &operator=(const ChannelInputs &) = delete;
    ~ChannelInputs() = default;

    const cairn_tensor *keep(const cairn_tensor &view) { return &(views.at(count++) = view); }

    const cairn_tensor *statistic(const Call &call, size_t i) {
        if (!call.has(i))
            return nullptr;
        at::ScalarType own = call.tensor(i).scalar_type();
        accept_if(own == type ||
                  (!is_settled && c10::isReducedFloatingType(type) && own == at::kFloat));
        type = own;
        is_settled = true;
        return keep(call.view(i));
    }

    // Mixed-precision training leaves 16-bit weights beside float32 running statistics, as on CUDA.
    const cairn_tensor *parameter(const Call &call, size_t i) {
        bool is_narrower = call.has(i) && norm.running_mean && type == at::kFloat &&
                           c10::isReducedFloatingType(call.tensor(i).scalar_type());
        return is_narrower ? keep(call.view(i)) : statistic(call, i);
    }

    const cairn_tensor *like_input(Call &call, bool is_plain) {
        return keep(output_in_format(call, 0, tensor.sizes(), tensor.scalar_type(),
                                     is_plain ? at::MemoryFormat::Contiguous
                                              : tensor.suggest_memory_format()));
    }

    void differentiate(Call &call, size_t mask, bool is_plain) {
        std::array<const cairn_tensor *, 3> grads = {};
        cairn_tensor grad = call.view(0);
        accept_if(grad.dtype == input.dtype);
        at::ScalarType of_weight = norm.weight ? to_torch(norm.weight->dtype) : type;
        for (size_t k = 0; k < grads.size(); k++)
            if (call[mask].toListRef()[k].toBool())
                grads[k] = k == 0 ? like_input(call, is_plain)
                                  : keep(call.output(k, {input.shape[1]}, of_weight));
        launched(
            cairn_channel_norm_backward(call.stream(), grads[0], grads[1], grads[2], &grad, &norm));
    }

    const at::Tensor &tensor;
    cairn_tensor input;
    at::ScalarType type; // of the statistics
    bool is_settled = false;
    std::array<cairn_tensor, 8> views;
    size_t count = 0;
    cairn_channel_norm norm = {};
};

// The CPU folds the mean into a shift only if nothing is strided, and is otherwise more exact.
bool is_all_dense(const Call &call) {
    const at::Tensor &input = call.tensor(0);
    bool is_so = input.is_contiguous() || input.is_contiguous(input.suggest_memory_format());
    for (size_t i : {1, 2, 3, 4})
        is_so &= !call.has(i) || call.tensor(i).is_contiguous();
    return is_so;
}

// The overloads differ in which of the arguments after the bias they have.
enum BatchNormForm { kHasRunning = 1, kHasTraining = 2, kAlwaysTrains = 4 };

// Outside training there are no statistics to save, so those results are empty.
void batch_norm(Call &call) {
    int form = call.option<int>();
    ChannelInputs in(call, 0);
    cairn_channel_norm &norm = in.norm;
    accept_if(in.tensor.numel() > 0);
    if (form & kHasRunning) {
        accept_if(call.has(3) == call.has(4));
        norm.running_mean = in.statistic(call, 3);
        norm.running_variance = in.statistic(call, 4);
    }
    norm.weight = in.parameter(call, 1);
    norm.bias = in.parameter(call, 2);
    norm.momentum = call.real(call.inputs() - 2);
    norm.epsilon = call.real(call.inputs() - 1);
    bool trains = form & kHasTraining ? call.flag(call.inputs() - 3) : form & kAlwaysTrains;
    accept_if(trains || norm.running_mean);
    const cairn_tensor *out = in.like_input(call, in.tensor.is_contiguous());
    cairn_tensor mean = call.output(1, {trains ? in.input.shape[1] : 0}, in.type);
    cairn_tensor rstd = call.output(2, {trains ? in.input.shape[1] : 0}, in.type);
    if (!(form & kHasTraining))
        call.output(3, {0}, at::kByte); // cuDNN's reserve
    if (trains) {
        norm.mean = &mean;
        norm.rstd = &rstd;
    }
    launched(trains || !is_all_dense(call)
                 ? cairn_channel_norm_forward(call.stream(), out, &norm)
                 : cairn_batch_norm_inference(call.stream(), out, &in.input, norm.running_mean,
                                              norm.running_variance, norm.weight, norm.bias,
                                              norm.epsilon));
}

void batch_norm_backward(Call &call) {
    ChannelInputs in(call, 1);
    accept_if(in.tensor.numel() > 0);
    in.norm.running_mean = in.statistic(call, 3);
    in.norm.running_variance = in.statistic(call, 4);
    in.norm.weight = in.parameter(call, 2);
    if (call.flag(7)) {
        in.norm.mean = in.keep(call.view(5));
        in.norm.rstd = in.keep(call.view(6));
    }
    in.norm.epsilon = call.real(8);
    in.differentiate(call, 9, in.tensor.is_contiguous() && call.tensor(0).is_contiguous());
}

// The arguments (N, C, HxW, group), from `first` on.
int64_t groups_of(const Call &call, size_t first, const at::Tensor &input) {
    accept_if(call.integer(first) == input.size(0) && call.integer(first + 1) == input.size(1) &&
              call.integer(first + 2) == c10::multiply_integers(input.sizes().slice(2)) &&
              call.integer(first + 3) > 0 && call.integer(first + 3) <= input.size(1));
    return call.integer(first + 3);
}

void group_norm(Call &call) {
    ChannelInputs in(call, 0);
    cairn_channel_norm &norm = in.norm;
    norm.weight = in.parameter(call, 1);
    norm.bias = in.parameter(call, 2);
    norm.groups = groups_of(call, 3, in.tensor);
    norm.epsilon = call.real(7);
    const cairn_tensor *out = in.like_input(call, false);
    norm.mean = in.keep(call.output(1, {in.input.shape[0], norm.groups}, in.type));
    norm.rstd = in.keep(call.output(2, {in.input.shape[0], norm.groups}, in.type));
    launched(cairn_channel_norm_forward(call.stream(), out, &norm));
}

void group_norm_backward(Call &call) {
    ChannelInputs in(call, 1);
    accept_if(call.has(2) && call.has(3));
    in.norm.mean = in.statistic(call, 2);
    in.norm.rstd = in.statistic(call, 3);
    in.norm.weight = in.parameter(call, 4);
    in.norm.groups = groups_of(call, 5, in.tensor);
    in.differentiate(call, 9, false);
}

} // namespace

NativeOps channel_norm_ops() {
    return {
        {"native_batch_norm native_batch_norm.out _native_batch_norm_legit "
         "_native_batch_norm_legit.out",
         batch_norm, kHasRunning | kHasTraining},
        {"_native_batch_norm_legit.no_stats _native_batch_norm_legit.no_stats_out", batch_norm,
         kHasTraining},
        {"_batch_norm_with_update _batch_norm_with_update.out", batch_norm,
         kHasRunning | kAlwaysTrains},
        {"_batch_norm_no_update", batch_norm, kHasRunning},
        {"native_batch_norm_backward batch_norm_backward", batch_norm_backward},
        {"native_group_norm", group_norm},
        {"native_group_norm_backward", group_norm_backward},
    };
}

} // namespace npu
