/* What attention does for each query, whichever kernel computes its scores. */
#ifndef CAIRN_CPU_SIMD_ATTENTION_ROWS_H
#define CAIRN_CPU_SIMD_ATTENTION_ROWS_H

#include "cpu/simd/attention/kernels.h"
#include "cpu/simd/gemm/blocks.h"

/* The most scores that a row holds at once. */
enum { KEY_BLOCK = CAIRN_KEY_BLOCK };

typedef cairn_query_index query_index;

/* A head's matrix in a four-axis operand, from `row` on. */
static inline cairn_matrix head_matrix(const cairn_op *op, int operand, int64_t batch, int64_t head,
                                       int64_t row) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    int64_t offset =
        batch * cairn_broadcast_stride(view, 4, 0) + head * cairn_broadcast_stride(view, 4, 1);
    return cairn_matrix_from(cairn_matrix_in(view, 4, offset), row, 0);
}

static inline cairn_matrix query_row(const cairn_op *op, int operand, query_index at) {
    return head_matrix(op, operand, at.batch, at.head, at.query);
}

/* A query's place in a float32 operand of shape [batch, heads, queries, ...]. */
static inline float *statistic_of(const cairn_op *op, int operand, query_index at) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return (float *)cairn_view_data(view) + at.batch * view->strides[0] +
           at.head * view->strides[1] + at.query * view->strides[2];
}

/* How many keys causality lets a query see. */
static inline int64_t keys_seen(const cairn_op *op, int64_t query) {
    int64_t keys = cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[2];
    return op->attention.causal ? cairn_clamp(query + 1 + op->attention.diagonal, 0, keys) : keys;
}

static inline void store_block(cairn_matrix to, const float *from, int64_t rows, int64_t columns) {
    cairn_grid grid = {rows, columns, to.row_stride, to.column_stride, columns};
    if (rows > 0 && columns > 0)
        ISA(transfers).store[to.dtype](to.data, from, &grid);
}

static inline void scale_row(float *values, int64_t count, float factor) {
    SIMD
    for (int64_t i = 0; i < count; i++)
        values[i] *= factor;
}

/* Rounds a row of weights to bfloat16, in its first half. A NaN may be lost, but is in the total.
 */
static inline void narrow_row(float *weights, int64_t count) {
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec_halves halves =
            __builtin_convertvector(((vec_bits)vec_load(weights + i) + 0x8000) >> 16, vec_halves);
        memcpy((uint16_t *)weights + i, &halves, sizeof halves);
    }
}

/* One past the last key in [begin, end) that the query sees, or `begin` if it sees none. */
int64_t ISA(end_of_seen)(const cairn_op *op, query_index at, int64_t begin, int64_t end);

/* The scores of at least one query, and of consecutive ones in a head. */
typedef struct score_rows {
    float *data;
    int64_t rows, keys, pitch;
} score_rows;

/* Applies the mask and causality to the scores of the keys from `left` on, and pads them to whole
 * vectors. What a query may not see scores -infinity. */
void ISA(mask_scores)(const cairn_op *op, query_index first, int64_t left, score_rows scores);

/* Raises each row's peak to the largest of its padded scores, turns each into exp(score - peak),
 * and gives their total. A NaN leaves the peak alone, and still reaches the total. */
void ISA(weigh_scores)(score_rows scores, float *peaks, float *totals);

/* Writes the results of up to a block of queries, from their weighted sums of values and their
 * weights' totals. */
void ISA(finish_queries)(const cairn_op *op, query_index first, int64_t rows, float *sums,
                         const float *peaks, const float *totals);

#endif
