#include "ops/paged_attention.h"

#include "device/device.h"
#include "device/errors.h"
#include "device/streams.h"
#include "fallback/host_capture.h"
#include "ops/fused.h"

#include <cairn/private_attention.h>

#include <array>

namespace npu {
namespace {

using IfGiven = const std::optional<at::Tensor> &;

// Keeps the views that a description points to.
class PagedViews {
public:
    const cairn_tensor *operator()(const at::Tensor &tensor) {
        return &(views_.at(count_++) = need(tensor));
    }

    const cairn_tensor *operator()(IfGiven tensor) {
        return tensor && tensor->defined() ? (*this)(*tensor) : nullptr;
    }

    cairn_lengths lengths(IfGiven tensor, at::OptionalIntArrayRef ends, bool is_packed) {
        static const int64_t none = 0;
        if (!ends)
            return {(*this)(tensor), nullptr, 0, is_packed};
        return {(*this)(tensor), ends->empty() ? &none : ends->data(),
                static_cast<int64_t>(ends->size()), is_packed};
    }

private:
    std::array<cairn_tensor, 16> views_ = {};
    size_t count_ = 0;
};

void attend_paged(const at::Tensor &out, IfGiven logsumexp, const at::Tensor &query,
                  const at::Tensor &key, const at::Tensor &value, double scale, IfGiven table,
                  IfGiven query_ends, at::OptionalIntArrayRef query_list, bool packs_queries,
                  IfGiven key_ends, at::OptionalIntArrayRef key_list, bool packs_keys,
                  int64_t before, int64_t after, bool aligns_ends, IfGiven mask, IfGiven sinks,
                  IfGiven query_rope, IfGiven key_rope, IfGiven key_scales, IfGiven key_offsets,
                  IfGiven value_scales, IfGiven value_offsets, bool scales_follow_sequences) {
    OnDevice on(query.is_privateuseone() ? query.device() : device());
    if (is_exporting())
        refuse_under_capture("a model file cannot hold paged attention; use "
                             "scaled_dot_product_attention");
    PagedViews view;
    const cairn_paged_attention attention = {
        .query = view(query),
        .key = {view(key), view(key_scales), view(key_offsets)},
        .value = {view(value), view(value_scales), view(value_offsets)},
        .query_rope = view(query_rope),
        .key_rope = view(key_rope),
        .table = view(table),
        .queries = view.lengths(query_ends, query_list, packs_queries),
        .keys = view.lengths(key_ends, key_list, packs_keys),
        .scales_follow_sequences = scales_follow_sequences,
        .mask = view(mask),
        .sinks = view(sinks),
        .scale = scale,
        .before = before,
        .after = after,
        .aligns_ends = aligns_ends,
        .out = view(out),
        .logsumexp = view(logsumexp)};
    check(cairn_paged_attention_forward(current_stream(), &attention));
}

} // namespace

void register_paged_attention(torch::Library &library) {
    library.def("paged_attention_into(Tensor(a!) out, Tensor(b!)? logsumexp, Tensor query, "
                "Tensor key, Tensor value, float scale, Tensor? table, Tensor? query_ends, "
                "SymInt[]? query_list, bool packs_queries, Tensor? key_ends, SymInt[]? key_list, "
                "bool packs_keys, int before, int after, bool aligns_ends, Tensor? mask, "
                "Tensor? sinks, Tensor? query_rope, Tensor? key_rope, Tensor? key_scales, "
                "Tensor? key_offsets, Tensor? value_scales, Tensor? value_offsets, "
                "bool scales_follow_sequences) -> ()");
    library.impl("paged_attention_into",
                 torch::dispatch(c10::DispatchKey::PrivateUse1, attend_paged));
}

} // namespace npu
