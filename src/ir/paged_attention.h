/* The operands of attention over a paged cache, which cairn/private_attention.h describes. */
#ifndef CAIRN_IR_PAGED_ATTENTION_H
#define CAIRN_IR_PAGED_ATTENTION_H

#include "ir/op.h"

enum {
    /* These say which parts of the others are touched. */
    CAIRN_PAGED_TABLE,
    CAIRN_PAGED_QUERY_ENDS,
    CAIRN_PAGED_KEY_ENDS,
    /* These have a row for each query. */
    CAIRN_PAGED_QUERY,
    CAIRN_PAGED_QUERY_ROPE,
    CAIRN_PAGED_OUT,
    CAIRN_PAGED_LOGSUMEXP,
    /* These have one for each key. */
    CAIRN_PAGED_KEY_ROPE,
    CAIRN_PAGED_KEY,
    CAIRN_PAGED_KEY_SCALES,
    CAIRN_PAGED_KEY_OFFSETS,
    CAIRN_PAGED_VALUE,
    CAIRN_PAGED_VALUE_SCALES,
    CAIRN_PAGED_VALUE_OFFSETS,

    CAIRN_PAGED_MASK,
    CAIRN_PAGED_SINKS,
    CAIRN_PAGED_OPERANDS
};

/* How far after a cache its scales and its offsets are. */
enum { CAIRN_TO_SCALES = 1, CAIRN_TO_OFFSETS = 2 };

/* Far more than a server batches, and few enough to walk even if their lengths are broadcast. */
enum { CAIRN_MAX_SEQUENCES = 1 << 20 };

typedef struct cairn_sequence {
    int64_t index;
    int64_t item, first_query, queries; /* where its queries are */
    int64_t first_key, keys;            /* in its block, or in its row of the table */
} cairn_sequence;

int64_t cairn_sequence_count(const cairn_op *op);

/* Reads the lengths of sequence `index`, and checks that the operands hold it. For any but the
 * first, `sequence` must come in as the one before. */
cairn_status cairn_read_sequence(const cairn_op *op, int64_t index, cairn_sequence *sequence);

/* Checks the table's entries for the sequence's keys [begin, end). */
cairn_status cairn_check_blocks(const cairn_op *op, const cairn_sequence *sequence, int64_t begin,
                                int64_t end);

/* Keys that lie one after another in a block. */
typedef struct cairn_key_run {
    int64_t block, slot, count;
} cairn_key_run;

/* The run that starts at the sequence's key `begin`, and stops at `end` if its block does not. */
cairn_key_run cairn_key_run_at(const cairn_op *op, const cairn_sequence *sequence, int64_t begin,
                               int64_t end);

/* The same keys in the scales and the offsets. */
static inline cairn_key_run cairn_scales_run(const cairn_op *op, const cairn_sequence *sequence,
                                             int64_t begin, cairn_key_run run) {
    return op->paged_attention.scales_follow_sequences
               ? (cairn_key_run){sequence->index, sequence->first_key + begin, run.count}
               : run;
}

/* The mask's row for the sequence's first query, and its column for the first key. */
static inline int64_t cairn_first_mask_row(const cairn_op *op, const cairn_sequence *sequence) {
    return op->paged_attention.packs_queries ? 0 : sequence->first_query;
}

static inline int64_t cairn_first_mask_column(const cairn_op *op, const cairn_sequence *sequence) {
    return op->paged_attention.packs_keys ? 0 : sequence->first_key;
}

/* The key that is level with the sequence's query, from which its window is measured. */
static inline int64_t cairn_level_key(const cairn_op *op, const cairn_sequence *sequence,
                                      int64_t query) {
    return query + (op->paged_attention.aligns_ends ? sequence->keys - sequence->queries : 0);
}

/* How many query heads share each key head. */
static inline int64_t cairn_heads_per_group(const cairn_op *op) {
    return cairn_op_tensor(op, CAIRN_PAGED_QUERY)->shape[1] /
           cairn_op_tensor(op, CAIRN_PAGED_KEY)->shape[1];
}

/* Of a cache, or 0 if it is left out. */
static inline int64_t cairn_cache_width(const cairn_op *op, int operand) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return cairn_op_has(op, operand) ? cairn_shape_count(view->rank - 3, view->shape + 3) : 0;
}

#endif
