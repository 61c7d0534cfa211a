#include "runtime/dispatch.h"

#include <stdlib.h>

#include "ir/footprint.h"
#include "runtime/submit.h"

cairn_status cairn_make_dispatch(const cairn_dispatch_routine *routine, const int32_t grid[3],
                                 const cairn_operand *operands, int operand_count,
                                 const uint64_t *scalars, int scalar_count, cairn_op *out) {
    CAIRN_REQUIRE(routine && routine->name, "a dispatch needs a routine with a name");
    const char *name = routine->name;
    CAIRN_REQUIRE(grid, "%s: the grid is NULL", name);
    CAIRN_REQUIRE(cairn_max(operand_count, scalar_count) <= CAIRN_MAX_DISPATCH_ARGUMENTS,
                  "%s: a dispatch takes at most %d operands, and as many scalars", name,
                  CAIRN_MAX_DISPATCH_ARGUMENTS);
    CAIRN_REQUIRE(scalar_count == 0 || (scalar_count > 0 && scalars), "%s: the scalars are missing",
                  name);
    CAIRN_TRY(cairn_check_operands(name, operands, operand_count));
    *out = (cairn_op){.opcode = CAIRN_OP_DISPATCH,
                      .name = name,
                      .operands = (cairn_operand *)operands,
                      .operand_count = operand_count,
                      .dispatch = {.routine = *routine,
                                   .grid = {grid[0], grid[1], grid[2]},
                                   .routine_operands = operand_count,
                                   .scalar_count = scalar_count,
                                   .scalars = scalars}};
    return cairn_info_of(out)->validate(out);
}

static bool may_touch_gaps(const cairn_operand *operand) {
    return operand->access != CAIRN_WRITE && cairn_view_count(&operand->tensor) > 0 &&
           cairn_footprint_of(&operand->tensor).rank > 0;
}

/* Every element from the operand's lowest to its highest. */
static cairn_operand span_of(const cairn_operand *operand) {
    const cairn_tensor *view = &operand->tensor;
    cairn_extent extent = cairn_view_extent(view);
    int64_t bytes = cairn_dtype_bytes(view->dtype);
    int64_t length = (extent.end - extent.begin) / bytes;
    return (cairn_operand){{view->buffer, extent.begin / bytes, view->dtype, 1, {length}, {1}},
                           operand->access};
}

/* A view with gaps gets its whole span as a further operand. So validity and the pager, which
 * follow elements, cover all that the routine may touch. */
cairn_status cairn_submit_dispatch(cairn_stream *stream, cairn_op *op,
                                   const cairn_operand *hidden) {
    if (cairn_dispatch_is_empty(op))
        return CAIRN_OK;
    int added = hidden != NULL;
    for (int i = 0; i < op->operand_count; i++)
        added += may_touch_gaps(&op->operands[i]);
    if (added == 0)
        return cairn_stream_submit(stream, op, NULL);
    cairn_op whole = *op;
    cairn_operand *operands = malloc((size_t)(op->operand_count + added) * sizeof *operands);
    if (!operands)
        return CAIRN_NO_HEAP("a dispatch");
    whole.operands = operands;
    for (int i = 0; i < op->operand_count; i++) {
        operands[i] = op->operands[i];
        if (may_touch_gaps(&operands[i]))
            operands[whole.operand_count++] = span_of(&operands[i]);
    }
    if (hidden)
        operands[whole.operand_count++] = *hidden;
    cairn_status status = cairn_stream_submit(stream, &whole, NULL);
    free(operands);
    return status;
}

cairn_status cairn_dispatch(cairn_stream *stream, const cairn_dispatch_routine *routine,
                            const int32_t grid[3], const cairn_operand *operands, int operand_count,
                            const uint64_t *scalars, int scalar_count) {
    cairn_op op;
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(
        cairn_make_dispatch(routine, grid, operands, operand_count, scalars, scalar_count, &op));
    return cairn_submit_dispatch(stream, &op, NULL);
}
