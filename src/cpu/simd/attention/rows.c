#include "cpu/simd/attention/rows.h"

#include <float.h>

int64_t ISA(end_of_seen)(const cairn_op *op, query_index at, int64_t begin, int64_t end) {
    end = cairn_clamp(keys_seen(op, at.query), begin, end);
    if (!cairn_op_has(op, CAIRN_ATTENTION_MASK))
        return end;
    cairn_matrix mask = query_row(op, CAIRN_ATTENTION_MASK, at);
    const uint32_t hidden = mask.dtype == CAIRN_BOOL ? 0 : maths_bits(-__builtin_inff());
    _Alignas(CAIRN_CACHE_LINE) float loaded[KEY_BLOCK];
    /* The search starts small, since most masks keep their last key. */
    for (int64_t count = 1; end > begin; end -= count, count = KEY_BLOCK) {
        count = cairn_min(count, end - begin);
        widen_block(loaded, 0, cairn_matrix_from(mask, 0, end - count), 1, count);
        int32_t kept = 0;
        for (int32_t i = 0; i < (int32_t)count; i++) {
            int32_t through = maths_bits(loaded[i]) != hidden ? i + 1 : 0;
            kept = through > kept ? through : kept;
        }
        if (kept > 0)
            return end - count + kept;
    }
    return begin;
}

static void apply_mask(cairn_matrix mask, float *scores, int64_t count) {
    _Alignas(CAIRN_CACHE_LINE) float loaded[KEY_BLOCK];
    widen_block(loaded, 0, mask, 1, count);
    const bool is_bool = mask.dtype == CAIRN_BOOL;
    SIMD
    for (int64_t i = 0; i < count; i++) {
        float kept = maths_choose(maths_bits(loaded[i]) != 0, scores[i], -__builtin_inff());
        scores[i] = is_bool ? kept : scores[i] + loaded[i];
    }
}

void ISA(mask_scores)(const cairn_op *op, query_index at, int64_t left, float *scores,
                      int64_t count) {
    int64_t seen = cairn_clamp(keys_seen(op, at.query) - left, 0, count);
    if (cairn_op_has(op, CAIRN_ATTENTION_MASK))
        apply_mask(cairn_matrix_from(query_row(op, CAIRN_ATTENTION_MASK, at), 0, left), scores,
                   seen);
    for (int64_t end = cairn_round_up(count, VEC_LANES); seen < end; seen += VEC_LANES)
        vec_store_some(scores + seen, vec_splat(-__builtin_inff()), end - seen, CAIRN_FLOAT32);
}

static float largest(const float *scores, int64_t count, float start) {
    vec most = vec_splat(start);
    for (int64_t i = 0; i < count; i += VEC_LANES)
        most = vec_max(vec_load(scores + i), most);
    return vec_largest(most);
}

float ISA(weigh_scores)(float *scores, int64_t count, float *peak) {
    *peak = largest(scores, count, *peak);
    const vec shift = vec_splat(*peak == -__builtin_inff() ? 0 : *peak);
    vec sum = vec_splat(0);
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec weights = vec_exp_of_negative(vec_load(scores + i) - shift);
        vec_store(scores + i, weights);
        sum += weights;
    }
    return vec_sum(sum);
}

void ISA(finish_query)(const cairn_op *op, query_index at, float *sums, float peak, float total) {
    int64_t width = cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->shape[3];
    bool sees_nothing = total == 0;
    scale_row(sums, width, sees_nothing ? 0 : 1 / total);
    store_block(query_row(op, CAIRN_ATTENTION_OUT, at), sums, 1, width);
    if (cairn_op_has(op, CAIRN_ATTENTION_LOGSUMEXP))
        *statistic_of(op, CAIRN_ATTENTION_LOGSUMEXP, at) =
            sees_nothing ? 0 : peak + maths_log(total);
    if (!cairn_op_has(op, CAIRN_ATTENTION_STATISTICS))
        return;
    float *pair = statistic_of(op, CAIRN_ATTENTION_STATISTICS, at);
    pair[0] = sees_nothing ? -FLT_MAX : peak;
    pair[cairn_op_tensor(op, CAIRN_ATTENTION_STATISTICS)->strides[3]] = sees_nothing ? 1 : total;
}
