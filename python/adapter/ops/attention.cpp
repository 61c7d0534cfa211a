// scaled_dot_product_attention, through the pair of ops that PyTorch leaves for a device to fill.
#include "device/errors.h"
#include "device/generator.h"
#include "device/storage.h"
#include "ops/call.h"
#include "ops/tables.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include <cmath>

namespace npu {
namespace {

bool fits_attention(const at::Tensor &tensor, at::ScalarType type) {
    // Under torch.compile its sizes may be symbols, so they cannot be read here.
    return tensor.is_privateuseone() && !tensor.is_nested() && tensor.dim() == 4 &&
           tensor.scalar_type() == type && !tensor.is_neg();
}

// Anything else goes to PyTorch's formula, whose matmuls and softmax are native too.
int64_t choose_attention(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value,
                         const std::optional<at::Tensor> &mask, double, bool, std::optional<double>,
                         bool grouped) {
    at::ScalarType type = query.scalar_type();
    bool fused =
        (type == at::kFloat || type == at::kBFloat16 || type == at::kHalf) &&
        at::globalContext().userEnabledOverrideableSDP() && fits_attention(query, type) &&
        fits_attention(key, type) && fits_attention(value, type) &&
        query.sym_size(0) == key.sym_size(0) && query.sym_size(3) == key.sym_size(3) &&
        key.sym_sizes().slice(0, 3) == value.sym_sizes().slice(0, 3) && key.sym_size(1) > 0 &&
        key.sym_size(3) > 0 &&
        (grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1));
    if (fused && mask && mask->defined())
        fused = !mask->requires_grad() && mask->is_privateuseone() && mask->dim() <= 4;
    return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

void report_choice(Call &call) {
    call.set_result(0,
                    choose_attention(call.tensor(0), call.tensor(1), call.tensor(2),
                                     call[3].toOptional<at::Tensor>(), 0, false, {}, call.flag(7)));
}

// The result's heads and positions are ordered in memory as in `like`, so that later views need no
// copy.
cairn_tensor heads_output(Call &call, size_t k, const cairn_tensor &like, int64_t width) {
    TORCH_CHECK(like.rank == 4, "attention: the query, key and value need four dimensions");
    const int64_t *shape = like.shape;
    if (like.strides[1] >= like.strides[2])
        return call.output(k, {shape[0], shape[1], shape[2], width}, to_torch(like.dtype));
    int64_t row = std::max<int64_t>(width, 1);
    int64_t position = row * std::max<int64_t>(shape[1], 1);
    return call.output(k, {shape[0], shape[1], shape[2], width}, to_torch(like.dtype),
                       {position * std::max<int64_t>(shape[2], 1), row, position, 1});
}

// The arguments that forward and backward share. There is no CPU fallback, so bad arguments raise
// here.
struct AttentionInputs {
    AttentionInputs(const Call &call, size_t first, size_t dropout)
        : query(call.view(first)), key(call.view(first + 1)), value(call.view(first + 2)),
          mask(call.optional_view(first + 3)) {
        size_t scale = call.inputs() - 1;
        attention.query = &query;
        attention.key = &key;
        attention.value = &value;
        attention.mask = mask.get();
        attention.scale = call.has(scale)
                              ? call.real(scale)
                              : 1 / std::sqrt(static_cast<double>(call.tensor(first).size(-1)));
        attention.dropout = call.real(dropout);
        attention.causal = call.flag(dropout + 1);
    }

    cairn_tensor query, key, value;
    OptionalView mask;
    cairn_attention attention = {};
};

void attend(Call &call) {
    enum Result { kOut, kLogSumExp, kQueries = 4, kKeys, kRandomKey, kUnusedOffset };
    AttentionInputs in(call, 0, 4);
    cairn_tensor out = heads_output(call, kOut, in.query, call.tensor(2).size(-1));
    cairn_tensor logsumexp = call.output(kLogSumExp, sizes_of(out).slice(0, 3), at::kFloat);
    // AOTAutograd saves these two for the backward pass, so they are tensors even when unused.
    const bool draws = in.attention.dropout > 0;
    cairn_tensor random_key = call.output(kRandomKey, {draws ? 2 : 0}, at::kLong);
    call.output(kUnusedOffset, {0}, at::kLong);
    in.attention.out = &out;
    in.attention.logsumexp = &logsumexp;
    in.attention.random_key = draws ? &random_key : nullptr;
    check(cairn_attention_forward(call.stream(), state_of({}).get(), &in.attention));
    call.set_result(kQueries, in.query.shape[2]);
    call.set_result(kKeys, in.key.shape[2]);
}

void attend_backward(Call &call) {
    TORCH_CHECK_NOT_IMPLEMENTED(!call[5].toListRef()[3].toBool(),
                                "The npu attention kernel gives no gradient for its mask");
    AttentionInputs in(call, 1, 12);
    cairn_tensor grad_out = call.view(0);
    cairn_tensor out = call.view(6);
    cairn_tensor logsumexp = call.view(7);
    OptionalView random_key = in.attention.dropout > 0 ? call.optional_view(14) : OptionalView();
    in.attention.out = &out;
    in.attention.logsumexp = &logsumexp;
    in.attention.random_key = random_key.get();
    cairn_tensor grad_query = heads_output(call, 0, in.query, in.query.shape[3]);
    cairn_tensor grad_key = heads_output(call, 1, in.key, in.key.shape[3]);
    cairn_tensor grad_value = heads_output(call, 2, in.value, in.value.shape[3]);
    check(cairn_attention_backward(call.stream(), &grad_query, &grad_key, &grad_value, &grad_out,
                                   &in.attention));
}

} // namespace

NativeOps attention_ops() {
    at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
    return {
        {"_fused_sdp_choice", report_choice},
        {"_scaled_dot_product_fused_attention_overrideable", attend},
        {"_scaled_dot_product_fused_attention_overrideable_backward", attend_backward},
    };
}

} // namespace npu
