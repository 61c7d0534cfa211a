#include "ops/fused.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/generator.h"
#include "device/storage.h"
#include "device/streams.h"

#include <c10/core/WrapDimMinimal.h>

#include <vector>

namespace npu {

cairn_tensor need(const at::Tensor &tensor) {
    if (tensor.device() != device())
        refuse_two_devices(device(), tensor.device());
    cairn_tensor view;
    TORCH_CHECK_NOT_IMPLEMENTED(describe(tensor, view), "Cairn's fused ops do not take a ",
                                tensor.dtype(), " tensor of shape ", tensor.sizes());
    return view;
}

Made::Made(at::IntArrayRef sizes, at::ScalarType type)
    : tensor(new_tensor(sizes, type)), view(need(tensor)) {}

namespace {

std::tuple<at::Tensor, at::Tensor, at::Tensor> rms_norm(const at::Tensor &x,
                                                        const std::optional<at::Tensor> &residual,
                                                        const at::Tensor &gamma, double epsilon) {
    OnDevice on(x.device());
    cairn_tensor input = need(x);
    cairn_tensor weight = need(gamma);
    at::DimVector rows(x.sizes());
    std::fill(rows.end() - std::min(gamma.dim(), x.dim()), rows.end(), 1);
    Made out(x);
    Made rstd(rows, x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
    Made sum = residual ? Made(x) : Made({0}, x.scalar_type());
    cairn_norm norm = {&input, &weight, nullptr, weight.rank, epsilon, nullptr, &rstd.view};
    cairn_tensor added = need(residual.value_or(x));
    check(residual ? cairn_add_norm_forward(current_stream(), &out.view, &sum.view, &added, &norm)
                   : cairn_norm_forward(current_stream(), &out.view, &norm));
    return {out.tensor, rstd.tensor, sum.tensor};
}

std::tuple<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor &grad, const at::Tensor &x,
                                                     const at::Tensor &gamma,
                                                     const at::Tensor &rstd) {
    OnDevice on(x.device());
    const cairn_tensor views[] = {need(grad), need(x), need(gamma), need(rstd)};
    Made grad_x(x);
    Made grad_gamma(gamma);
    cairn_norm norm = {&views[1], &views[2], nullptr, views[2].rank, 0, nullptr, &views[3]};
    check(cairn_norm_backward(current_stream(), &grad_x.view, &grad_gamma.view, nullptr, &views[0],
                              &norm));
    return {grad_x.tensor, grad_gamma.tensor};
}

struct Halves {
    Halves(const cairn_tensor &whole, int64_t dim) {
        int axis = static_cast<int>(c10::maybe_wrap_dim(dim, whole.rank, false));
        int64_t length = whole.shape[axis] / 2;
        TORCH_CHECK(whole.shape[axis] % 2 == 0, "npu_swiglu: dimension ", dim,
                    " should be even, not ", whole.shape[axis]);
        check(cairn_tensor_slice(&whole, axis, 0, length, &gate));
        check(cairn_tensor_slice(&whole, axis, length, length, &value));
    }

    cairn_tensor gate = {}, value = {};
};

at::Tensor swiglu(const at::Tensor &x, int64_t dim) {
    OnDevice on(x.device());
    Halves in(need(x), dim);
    Made out({in.gate.shape, static_cast<size_t>(in.gate.rank)}, x.scalar_type());
    check(cairn_swiglu(current_stream(), &out.view, &in.gate, &in.value));
    return out.tensor;
}

at::Tensor swiglu_backward(const at::Tensor &grad, const at::Tensor &x, int64_t dim) {
    OnDevice on(x.device());
    cairn_tensor pull = need(grad);
    Made out(x);
    Halves in(need(x), dim);
    Halves grads(out.view, dim);
    check(cairn_swiglu_backward(current_stream(), &grads.gate, &grads.value, &pull, &in.gate,
                                &in.value));
    return out.tensor;
}

at::Tensor rotary(const at::Tensor &x, const at::Tensor &cosine, const at::Tensor &sine,
                  bool interleaved, bool transposed) {
    OnDevice on(x.device());
    const cairn_tensor views[] = {need(x), need(cosine), need(sine)};
    Made out(x);
    check(cairn_rotary(current_stream(), &out.view, &views[0], &views[1], &views[2],
                       (interleaved ? CAIRN_ROTARY_INTERLEAVED : 0) |
                           (transposed ? CAIRN_ROTARY_TRANSPOSED : 0)));
    return out.tensor;
}

// One tensor for each group, or one of a rank more that holds them all.
std::vector<cairn_tensor> groups_in(at::TensorList tensors, int64_t rank, int64_t count) {
    std::vector<cairn_tensor> views;
    bool is_stacked = tensors.size() == 1 && tensors[0].dim() == rank + 1;
    for (const at::Tensor &tensor : is_stacked ? tensors[0].unbind() : tensors.vec())
        views.push_back(need(tensor));
    TORCH_CHECK(std::cmp_equal(views.size(), count), "npu_grouped_matmul: group_list has ", count,
                " groups, but there are ", views.size(), rank == 2 ? " weights" : " biases");
    return views;
}

at::Tensor grouped_matmul(const at::Tensor &x, at::TensorList weights, at::TensorList biases,
                          const at::Tensor &ends) {
    OnDevice on(x.device());
    const cairn_tensor views[] = {need(x), need(ends)};
    TORCH_CHECK(!weights.empty(), "npu_grouped_matmul needs a weight");
    std::vector<cairn_tensor> factors = groups_in(weights, 2, ends.numel());
    std::vector<cairn_tensor> bias_views = groups_in(biases, 1, biases.empty() ? 0 : ends.numel());
    Made out({x.size(0), weights[0].size(-1)},
             x.scalar_type() == at::kChar ? at::kInt : x.scalar_type());
    check(cairn_grouped_matmul(current_stream(), &out.view, &views[0], factors.data(),
                               bias_views.empty() ? nullptr : bias_views.data(), &views[1]));
    return out.tensor;
}

at::Tensor grouped_matmul_by_depth(const at::Tensor &a, const at::Tensor &b,
                                   const at::Tensor &ends) {
    OnDevice on(a.device());
    const cairn_tensor views[] = {need(a), need(b), need(ends)};
    Made out({ends.numel(), a.size(0), b.size(-1)}, a.scalar_type());
    check(cairn_grouped_matmul_by_depth(current_stream(), &out.view, &views[0], &views[1],
                                        &views[2]));
    return out.tensor;
}

// Gives the output, its log-sum-exp, the softmax's statistics and dropout's key. With
// `heads_inside`, the output's memory order is [batch, position, head, feature].
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>
attention_with_statistics(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value,
                          const std::optional<at::Tensor> &bias, double dropout, bool causal,
                          double scale, bool heads_inside) {
    OnDevice on(query.device());
    TORCH_CHECK(query.dim() == 4, "attention: the query needs four dimensions");
    int64_t batch = query.size(0);
    int64_t heads = query.size(1);
    int64_t queries = query.size(2);
    at::Tensor out = heads_inside
                         ? new_tensor({batch, queries, heads, value.size(-1)}, query.scalar_type())
                               .transpose(1, 2)
                         : new_tensor({batch, heads, queries, value.size(-1)}, query.scalar_type());
    Made logsumexp({batch, heads, queries}, at::kFloat);
    Made statistics({batch, heads, queries, 2}, at::kFloat);
    Made random_key(at::IntArrayRef{2}, at::kLong);
    const cairn_tensor views[] = {need(query), need(key), need(value),
                                  bias ? need(*bias) : cairn_tensor{}, need(out)};
    const cairn_attention attention = {.query = &views[0],
                                       .key = &views[1],
                                       .value = &views[2],
                                       .mask = bias ? &views[3] : nullptr,
                                       .scale = scale,
                                       .dropout = dropout,
                                       .causal = causal,
                                       .diagonal = 0,
                                       .out = &views[4],
                                       .logsumexp = &logsumexp.view,
                                       .random_key = &random_key.view};
    check(cairn_attention_with_statistics(current_stream(), state_of({}).get(), &attention,
                                          &statistics.view));
    return {out, logsumexp.tensor, statistics.tensor, random_key.tensor};
}

} // namespace

void register_fused_ops(torch::Library &library) {
    auto define = [&library](const char *schema, auto function) {
        library.def(schema, torch::dispatch(c10::DispatchKey::PrivateUse1, function));
    };
    define("rms_norm(Tensor x, Tensor? residual, Tensor gamma, float epsilon) -> (Tensor, Tensor, "
           "Tensor)",
           rms_norm);
    define(
        "rms_norm_backward(Tensor grad, Tensor x, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
        rms_norm_backward);
    define("swiglu(Tensor x, int dim) -> Tensor", swiglu);
    define("swiglu_backward(Tensor grad, Tensor x, int dim) -> Tensor", swiglu_backward);
    define(
        "rotary(Tensor x, Tensor cosine, Tensor sine, bool interleaved, bool transposed) -> Tensor",
        rotary);
    define("grouped_matmul(Tensor x, Tensor[] weights, Tensor[] biases, Tensor ends) -> Tensor",
           grouped_matmul);
    define("grouped_matmul_by_depth(Tensor a, Tensor b, Tensor ends) -> Tensor",
           grouped_matmul_by_depth);
    library.def("attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float dropout_p, "
                "bool causal, float scale, bool heads_inside) -> (Tensor, Tensor, Tensor, Tensor)",
                {at::Tag::nondeterministic_seeded});
    library.impl("attention",
                 torch::dispatch(c10::DispatchKey::PrivateUse1, attention_with_statistics));
}

} // namespace npu
