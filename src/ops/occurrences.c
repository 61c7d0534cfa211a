/* Finding which keys of a line are equal, by sorting them. */
#include "cairn/private.h"
#include "cairn/reduce.h"
#include "ops/checks.h"
#include "ops/index_op.h"
#include "ops/launch.h"
#include "ops/scratch.h"

/* Along the last axis. The sort is stable, so a key's last occurrence ends its run, and the search
 * counts the keys up to there. The order is stored from position 1, where that count finds it. */
static cairn_status find_lasts(cairn_stream *stream, const cairn_tensor *out,
                               const cairn_tensor *keys, cairn_scratch *scratch) {
    const int axis = keys->rank - 1;
    cairn_tensor needles = *keys;
    cairn_tensor sorted;
    cairn_tensor counts;
    cairn_tensor padded;
    cairn_tensor order = *keys;
    order.shape[axis]++;
    if (keys->dtype != CAIRN_FLOAT64) {
        CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_FLOAT64, keys->rank, keys->shape,
                                       &needles));
        CAIRN_TRY(cairn_copy(stream, &needles, keys));
    }
    CAIRN_TRY(
        cairn_scratch_tensor(scratch, stream, CAIRN_FLOAT64, keys->rank, keys->shape, &sorted));
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, keys->rank, keys->shape, &counts));
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, order.rank, order.shape, &padded));
    CAIRN_TRY(cairn_tensor_slice(&padded, axis, 1, keys->shape[axis], &order));
    CAIRN_TRY(cairn_sort(stream, &sorted, &order, &needles, axis, false));
    cairn_operand operands[CAIRN_LINE_OPERANDS] = {cairn_operand_of(&sorted, CAIRN_READ),
                                                   cairn_operand_of(&needles, CAIRN_READ),
                                                   cairn_operand_of(&counts, CAIRN_WRITE)};
    cairn_op search = {.opcode = CAIRN_OP_SEARCH,
                       .name = "last_occurrences",
                       .operands = operands,
                       .operand_count = CAIRN_LINE_OPERANDS};
    CAIRN_TRY(cairn_launch(stream, &search, NULL));
    cairn_index_op gather;
    CAIRN_TRY(cairn_index_op_begin(&gather, "gather", CAIRN_OP_GATHER, &padded, out, axis, 0));
    CAIRN_TRY(cairn_index_op_pick_elements(&gather, &counts));
    return cairn_launch(stream, &gather.op, NULL);
}

cairn_status cairn_last_occurrences(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *keys, int axis) {
    CAIRN_CHECK_TENSORS("last_occurrences", out, keys);
    CAIRN_TRY(cairn_check_axis("last_occurrences", keys, axis));
    cairn_tensor lines[2];
    CAIRN_TRY(cairn_tensor_transpose(out, axis, keys->rank - 1, &lines[0]));
    CAIRN_TRY(cairn_tensor_transpose(keys, axis, keys->rank - 1, &lines[1]));
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, find_lasts(stream, &lines[0], &lines[1], &scratch));
}
