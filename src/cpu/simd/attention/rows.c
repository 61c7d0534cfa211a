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

static void apply_mask(const float *mask, bool is_bool, float *scores, int64_t count) {
    SIMD
    for (int64_t i = 0; i < count; i++) {
        float kept = maths_choose(maths_bits(mask[i]) != 0, scores[i], -__builtin_inff());
        scores[i] = is_bool ? kept : scores[i] + mask[i];
    }
}

void ISA(mask_scores)(const cairn_op *op, query_index first, int64_t left, score_rows scores) {
    _Alignas(CAIRN_CACHE_LINE) float loaded[KEY_BLOCK];
    const bool has_mask = cairn_op_has(op, CAIRN_ATTENTION_MASK);
    const cairn_matrix mask =
        has_mask ? query_row(op, CAIRN_ATTENTION_MASK, first) : (cairn_matrix){0};
    const int64_t end = cairn_round_up(scores.keys, VEC_LANES);
    if (!has_mask && keys_seen(op, first.query) - left >= end && end == scores.keys)
        return;
    for (int64_t row = 0; row < scores.rows; row++) {
        float *own = scores.data + row * scores.pitch;
        int64_t seen = cairn_clamp(keys_seen(op, first.query + row) - left, 0, scores.keys);
        if (has_mask && (row == 0 || mask.row_stride != 0))
            widen_block(loaded, 0, cairn_matrix_from(mask, row, left), 1,
                        mask.row_stride != 0 ? seen : scores.keys);
        if (has_mask)
            apply_mask(loaded, mask.dtype == CAIRN_BOOL, own, seen);
        for (; seen < end; seen += VEC_LANES)
            vec_store_some(own + seen, vec_splat(-__builtin_inff()), end - seen, CAIRN_FLOAT32);
    }
}

ALWAYS_INLINE float largest(const float *scores, int64_t count, float start) {
    enum { CHAINS = 4 }; /* to hide the instruction's latency */
    vec most[CHAINS];
    UNROLLED for (int k = 0; k < CHAINS; k++) most[k] = vec_splat(start);
    int64_t i = 0;
    for (; i + (int64_t)CHAINS * VEC_LANES <= count; i += (int64_t)CHAINS * VEC_LANES) {
        UNROLLED for (int64_t k = 0; k < CHAINS; k++) most[k] =
            vec_max(vec_load(scores + i + k * VEC_LANES), most[k]);
    }
    for (; i < count; i += VEC_LANES)
        most[0] = vec_max(vec_load(scores + i), most[0]);
    return vec_largest(vec_max(vec_max(most[0], most[1]), vec_max(most[2], most[3])));
}

/* A row's exponentials wait for its peak, so the next row's peak is found meanwhile. */
void ISA(weigh_scores)(score_rows scores, float *peaks, float *totals) {
    float peak = largest(scores.data, scores.keys, peaks[0]);
    for (int64_t row = 0; row < scores.rows; row++) {
        float *own = scores.data + row * scores.pitch;
        const vec shift = vec_splat(peak == -__builtin_inff() ? 0 : peak);
        peaks[row] = peak;
        if (row + 1 < scores.rows)
            peak = largest(own + scores.pitch, scores.keys, peaks[row + 1]);
        vec sum = vec_splat(0);
        for (int64_t i = 0; i < scores.keys; i += VEC_LANES) {
            vec weights = vec_exp_of_negative(vec_load(own + i) - shift);
            vec_store(own + i, weights);
            sum += weights;
        }
        totals[row] = vec_sum(sum);
    }
}

static void write_statistics(const cairn_op *op, query_index at, float peak, float total) {
    float *pair = statistic_of(op, CAIRN_ATTENTION_STATISTICS, at);
    pair[0] = total == 0 ? -FLT_MAX : peak;
    pair[cairn_op_tensor(op, CAIRN_ATTENTION_STATISTICS)->strides[3]] = total == 0 ? 1 : total;
}

void ISA(finish_queries)(const cairn_op *op, query_index first, int64_t rows, float *sums,
                         const float *peaks, const float *totals) {
    const int64_t width = cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->shape[3];
    float factors[CAIRN_QUERY_BLOCK];
    float logs[CAIRN_QUERY_BLOCK];
    SIMD
    for (int64_t row = 0; row < rows; row++) {
        const int sees_nothing = totals[row] == 0;
        factors[row] = maths_choose(sees_nothing, 0, 1 / totals[row]);
        logs[row] = maths_choose(sees_nothing, 0, peaks[row] + maths_log(totals[row]));
    }
    for (int64_t row = 0; row < rows; row++)
        scale_row(sums + row * width, width, factors[row]);
    store_block(query_row(op, CAIRN_ATTENTION_OUT, first), sums, rows, width);
    if (cairn_op_has(op, CAIRN_ATTENTION_LOGSUMEXP)) {
        float *to = statistic_of(op, CAIRN_ATTENTION_LOGSUMEXP, first);
        for (int64_t row = 0; row < rows; row++)
            to[row * cairn_op_tensor(op, CAIRN_ATTENTION_LOGSUMEXP)->strides[2]] = logs[row];
    }
    for (int64_t row = 0; cairn_op_has(op, CAIRN_ATTENTION_STATISTICS) && row < rows; row++)
        write_statistics(op, (query_index){first.batch, first.head, first.query + row}, peaks[row],
                         totals[row]);
}
