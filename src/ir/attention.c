/* Attention's iteration space. */
#include "ir/attention.h"

#include "ir/iteration.h"

enum { BATCH, HEADS, POSITIONS };

/* The operands with a row for each key. The random key has no rows, and the rest one for each
 * query. */
static const uint32_t key_operands = 1U << CAIRN_ATTENTION_KEY | 1U << CAIRN_ATTENTION_VALUE |
                                     1U << CAIRN_ATTENTION_GRAD_KEY |
                                     1U << CAIRN_ATTENTION_GRAD_VALUE;

/* An axis of the scores, [batch, heads, queries, keys], which these operands follow along
 * their axis `own`. */
static cairn_iteration_axis *add_score_axis(cairn_iteration_space *space, const cairn_op *op,
                                            int64_t size, cairn_axis_kind kind, uint32_t operands,
                                            int own) {
    cairn_iteration_axis *axis = cairn_add_axis(space, size, kind);
    const int of_scores = own + (operands == key_operands);
    operands &= ~(1U << CAIRN_ATTENTION_RANDOM_KEY);
    for (int i = 0; i < op->operand_count; i++) {
        if (i == CAIRN_ATTENTION_MASK)
            cairn_follow_axis(axis, op, i, of_scores - (4 - cairn_op_tensor(op, i)->rank));
        else if (operands >> i & 1)
            cairn_follow_axis(axis, op, i, own);
    }
    return axis;
}

static bool only_sums_into_keys(const cairn_op *op) {
    return op->opcode == CAIRN_OP_ATTENTION_BACKWARD &&
           !cairn_op_has(op, CAIRN_ATTENTION_GRAD_QUERY);
}

static bool is_whole_backward(const cairn_op *op) {
    return op->opcode == CAIRN_OP_ATTENTION_BACKWARD &&
           cairn_op_has(op, CAIRN_ATTENTION_GRAD_QUERY) &&
           cairn_op_has(op, CAIRN_ATTENTION_GRAD_KEY);
}

/* Causality and dropout go by a score's place in the whole op. */
static void place_scores(cairn_op *tile, const cairn_op *whole, const int64_t *starts,
                         const int64_t *sizes) {
    (void)sizes;
    const cairn_attention_attributes *from = &whole->attention;
    const int64_t sharing = cairn_op_tensor(whole, CAIRN_ATTENTION_QUERY)->shape[HEADS] /
                            cairn_max(cairn_op_tensor(whole, CAIRN_ATTENTION_KEY)->shape[HEADS], 1);
    const bool by_keys = only_sums_into_keys(whole);
    const int64_t query = by_keys || is_whole_backward(whole) ? 0 : starts[POSITIONS];
    const int64_t key = by_keys ? starts[POSITIONS] : 0;
    tile->attention.diagonal = from->diagonal + query - key;
    tile->attention.first_score = from->first_score + (uint64_t)key +
                                  from->score_steps[BATCH] * (uint64_t)starts[BATCH] +
                                  from->score_steps[HEADS] * (uint64_t)(starts[HEADS] * sharing) +
                                  from->score_steps[POSITIONS] * (uint64_t)query;
}

/* The last block of queries may be short. */
static void place_blocks(cairn_op *tile, const cairn_op *whole, const int64_t *starts,
                         const int64_t *sizes) {
    const int64_t left = cairn_op_tensor(whole, CAIRN_ATTENTION_QUERY)->shape[POSITIONS] -
                         starts[POSITIONS + 2] * CAIRN_QUERY_BLOCK;
    for (int i = 0; i < tile->operand_count; i++) {
        cairn_tensor *view = &tile->operands[i].tensor;
        const int own = i == CAIRN_ATTENTION_MASK ? view->rank - 2 : POSITIONS;
        if (!(key_operands >> i & 1) && own >= 0 && own < view->rank)
            view->shape[own] = cairn_min(view->shape[own], left);
    }
    place_scores(tile, whole, starts, sizes);
}

/* The batch and the key heads; then the queries, which sum over the keys. A backward op sums both
 * ways, so it has more axes only if it leaves some gradients out. For those of the keys and values,
 * of one key head, they are the keys, which sum over the query heads and their blocks of queries.
 */
void cairn_iterate_attention(const cairn_op *op, cairn_iteration_space *space) {
    const int64_t *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    const int64_t *key = cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape;
    add_score_axis(space, op, key[BATCH], CAIRN_AXIS_PARALLEL, UINT32_MAX, BATCH);
    cairn_iteration_axis *axis =
        add_score_axis(space, op, key[HEADS], CAIRN_AXIS_PARALLEL, UINT32_MAX, HEADS);
    for (int i = 0; i < op->operand_count && axis->size > 0; i++)
        if (axis->maps[i].axis != CAIRN_NO_AXIS)
            axis->maps[i].stride = cairn_op_tensor(op, i)->shape[axis->maps[i].axis] / axis->size;
    space->narrow = place_scores;
    if (is_whole_backward(op))
        return;
    if (!only_sums_into_keys(op)) {
        add_score_axis(space, op, query[POSITIONS], CAIRN_AXIS_PARALLEL, ~key_operands, POSITIONS)
            ->unit = CAIRN_QUERY_BLOCK;
        add_score_axis(space, op, key[POSITIONS], CAIRN_AXIS_REDUCED, key_operands, POSITIONS);
        return;
    }
    add_score_axis(space, op, key[POSITIONS], CAIRN_AXIS_PARALLEL, key_operands, POSITIONS)->unit =
        CAIRN_KEY_BLOCK;
    add_score_axis(space, op, query[HEADS], CAIRN_AXIS_REDUCED, ~key_operands, HEADS);
    axis = add_score_axis(space, op, cairn_ceil_div(query[POSITIONS], CAIRN_QUERY_BLOCK),
                          CAIRN_AXIS_REDUCED, ~key_operands, POSITIONS);
    for (int i = 0; i < op->operand_count; i++)
        axis->maps[i].stride = CAIRN_QUERY_BLOCK;
    space->narrow = place_blocks;
}
