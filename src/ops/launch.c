#include "ops/launch.h"

#include "cairn/graph.h"
#include "ir/footprint.h"
#include "memory/pager/moves.h"
#include "memory/pager/pager.h"
#include "ops/copy_kernel.h"
#include "ops/scratch.h"

static bool is_clobbered(const cairn_op *op, int read) {
    for (int written = 0; written < op->operand_count; written++)
        if (written != read && (op->operands[written].access & CAIRN_WRITE) &&
            cairn_views_may_overlap(cairn_op_tensor(op, read), cairn_op_tensor(op, written)) &&
            !cairn_op_tolerates_overlap(op, read, written))
            return true;
    return false;
}

/* Whether an input in the caller's own memory must first be copied to the device. An op that
 * reads such memory cannot pause for a store, since the memory is gone when its call returns; and
 * one that writes part of a buffer may have to load the rest from a store. */
static cairn_status must_stage(cairn_stream *stream, const cairn_op *op, int read, bool *must) {
    const cairn_buffer *input = cairn_op_tensor(op, read)->buffer;
    if (!input || input->home != CAIRN_HOME_CALLER || cairn_stream_is_capturing(stream))
        return CAIRN_OK;
    CAIRN_TRY(cairn_queue_drain(stream->queue));
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *out = cairn_op_tensor(op, i);
        *must |= (op->operands[i].access & CAIRN_WRITE) && out->buffer &&
                 !cairn_view_fills_buffer(out) && cairn_tier_is_cold(cairn_tier_of(out->buffer));
    }
    return CAIRN_OK;
}

bool cairn_op_does_nothing(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++)
        if ((op->operands[i].access & CAIRN_WRITE) && cairn_view_count(cairn_op_tensor(op, i)) > 0)
            return false;
    return !cairn_has_other_effects(op) && cairn_op_draw_count(op) == 0;
}

/* Validates the op, unless it is short enough to run at once. *is_done if nothing is left to do. */
static inline cairn_status begin_launch(cairn_stream *stream, cairn_op *op, bool *is_done) {
    CAIRN_TRY(cairn_stream_check(stream));
    op->name = cairn_op_label_or(op->name);
    *is_done = cairn_run_if_short(stream, op);
    if (*is_done)
        return CAIRN_OK;
    CAIRN_TRY(cairn_op_validate(op));
    *is_done = cairn_op_does_nothing(op);
    return CAIRN_OK;
}

/* For an op that fills a new buffer, so that none of its inputs needs a copy. */
static cairn_status launch_without_copies(cairn_stream *stream, cairn_op *op,
                                          cairn_generator *generator) {
    bool is_done = false;
    CAIRN_TRY(begin_launch(stream, op, &is_done));
    return is_done ? CAIRN_OK : cairn_stream_submit(stream, op, generator);
}

static cairn_status submit_with_copies(cairn_stream *stream, cairn_op *op,
                                       cairn_generator *generator, cairn_scratch *scratch) {
    for (int i = 0; i < op->operand_count; i++) {
        if (op->operands[i].access != CAIRN_READ)
            continue;
        bool copies = is_clobbered(op, i);
        if (cairn_pager_is_on())
            CAIRN_TRY(must_stage(stream, op, i, &copies));
        if (!copies)
            continue;
        cairn_tensor *input = &op->operands[i].tensor;
        cairn_tensor copy;
        CAIRN_TRY(
            cairn_scratch_tensor(scratch, stream, input->dtype, input->rank, input->shape, &copy));
        CAIRN_TRY(cairn_copy_elements(stream, &copy, input, launch_without_copies));
        *input = copy;
    }
    return cairn_stream_submit(stream, op, generator);
}

cairn_status cairn_launch(cairn_stream *stream, cairn_op *op, cairn_generator *generator) {
    bool is_done = false;
    CAIRN_TRY(begin_launch(stream, op, &is_done));
    if (is_done)
        return CAIRN_OK;
    cairn_scratch scratch;
    scratch.count = 0;
    return cairn_scratch_end(&scratch, submit_with_copies(stream, op, generator, &scratch));
}

cairn_status cairn_kernel_launch(cairn_kernel *kernel, cairn_stream *stream,
                                 cairn_generator *generator) {
    CAIRN_TRY(cairn_kernel_finish(kernel));
    return cairn_launch(stream, &kernel->op, generator);
}
