/* A dispatch as an op. */
#ifndef CAIRN_RUNTIME_DISPATCH_H
#define CAIRN_RUNTIME_DISPATCH_H

#include "ir/op.h"

/* Checks the arguments of cairn_dispatch, and makes the op, which points to them. */
cairn_status cairn_make_dispatch(const cairn_dispatch_routine *routine, const int32_t grid[3],
                                 const cairn_operand *operands, int operand_count,
                                 const uint64_t *scalars, int scalar_count, cairn_op *out);

static inline bool cairn_dispatch_is_empty(const cairn_op *op) {
    return op->dispatch.grid[0] == 0 || op->dispatch.grid[1] == 0 || op->dispatch.grid[2] == 0;
}

/* Submits such an op, unless its grid is empty. `hidden` is NULL, or one more operand, which the
 * routine does not see. */
cairn_status cairn_submit_dispatch(cairn_stream *stream, cairn_op *op, const cairn_operand *hidden);

#endif
