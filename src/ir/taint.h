/* How invalid data and failures pass through an op. Only the outputs that depend on them become
 * invalid, so a fused kernel spoils no more than its ops would have spoiled one by one. */
#ifndef CAIRN_IR_TAINT_H
#define CAIRN_IR_TAINT_H

#include "ir/opcode.h"

/* What an op's invalid inputs do to it. Bit i stands for operand i. */
typedef struct cairn_taint {
    bool skips;        /* every output is spoiled, so the op does not run */
    bool mutes_checks; /* its checks read invalid data, so their failure is not reported */
    uint32_t spoiled;
    uint32_t unchanged; /* written in place, element by element: the same bytes stay invalid */
    char cause[CAIRN_MESSAGE_SIZE];
} cairn_taint;

void cairn_find_taint(const cairn_op *op, cairn_taint *out);

/* Marks each output written or invalid. It fails if one that is spoiled is host memory: its owner
 * reads that without asking, so the stream must report an error instead. */
cairn_status cairn_apply_taint(const cairn_op *op, const cairn_taint *taint);

/* Whether this is how a kernel says that a check failed. It has then still run to its end. */
static inline bool cairn_is_failed_check(const cairn_op *op, cairn_status status) {
    return cairn_op_is(op, CAIRN_HAS_PROGRAM) &&
           (status == CAIRN_BAD_VALUE || status == CAIRN_OUT_OF_RANGE);
}

/* Marks invalid what a failure with this status spoils. The cause is this thread's message. */
void cairn_apply_failure(const cairn_op *op, cairn_status status);

#endif
