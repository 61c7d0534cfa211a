#include "ops/launch.h"

#include "cairn/graph.h"
#include "ir/footprint.h"
#include "memory/pager/moves.h"
#include "memory/pager/pager.h"

static bool is_clobbered(const cairn_op *op, int read) {
    for (int written = 0; written < op->operand_count; written++)
        if (written != read && (op->operands[written].access & CAIRN_WRITE) &&
            cairn_views_may_overlap(cairn_op_tensor(op, read), cairn_op_tensor(op, written)) &&
            !cairn_op_tolerates_overlap(op, read, written))
            return true;
    return false;
}

/* An op on lent memory cannot pause, for that memory is gone when its call returns. One that writes
 * part of a buffer may have to load the rest from a store, so it reads a copy on the device. */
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

static cairn_status submit_apart(cairn_stream *stream, cairn_op *op, cairn_generator *generator,
                                 cairn_scratch *scratch) {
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
        CAIRN_TRY(cairn_copy(stream, &copy, input));
        *input = copy;
    }
    return cairn_stream_submit(stream, op, generator);
}

/* An empty tensor may still have 2^48 rows, which nothing should walk. */
static bool does_nothing(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++)
        if ((op->operands[i].access & CAIRN_WRITE) && cairn_view_count(cairn_op_tensor(op, i)) > 0)
            return false;
    return !cairn_has_other_effects(op) && cairn_op_draw_count(op) == 0;
}

cairn_status cairn_launch(cairn_stream *stream, cairn_op *op, cairn_generator *generator) {
    CAIRN_TRY(cairn_stream_check(stream));
    op->name = cairn_op_label_or(op->name);
    if (cairn_run_if_short(stream, op))
        return CAIRN_OK;
    CAIRN_TRY(cairn_op_validate(op));
    if (does_nothing(op))
        return CAIRN_OK;
    cairn_scratch scratch;
    scratch.count = 0;
    return cairn_scratch_end(&scratch, submit_apart(stream, op, generator, &scratch));
}

cairn_status cairn_check_views(const char *name, const cairn_tensor *const *views, size_t count,
                               bool optional) {
    for (size_t i = 0; i < count; i++)
        if (views[i] || !optional)
            CAIRN_TRY(cairn_check_view(name, views[i]));
    return CAIRN_OK;
}

cairn_status cairn_check_axis(const char *name, const cairn_tensor *view, int axis) {
    CAIRN_REQUIRE(axis >= 0 && axis < view->rank, "%s: a tensor of shape %s has no axis %d", name,
                  CAIRN_SHAPE_OF(view), axis);
    return CAIRN_OK;
}

cairn_status cairn_check_float(const char *name, const cairn_tensor *view) {
    if (view && !cairn_dtype_is_float(view->dtype))
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "%s: takes floating tensors, not %s", name,
                          cairn_dtype_name(view->dtype));
    return CAIRN_OK;
}

cairn_status cairn_check_shaped(const char *name, const cairn_tensor *view, int rank,
                                const int64_t *shape) {
    CAIRN_REQUIRE(!view || cairn_view_has_shape(view, rank, shape),
                  "%s: a tensor should have shape %s, not %s", name,
                  cairn_describe_shape(rank, shape).text, CAIRN_SHAPE_OF(view));
    return CAIRN_OK;
}

cairn_status cairn_check_alike(const char *name, const cairn_tensor *const *tensors, int count) {
    for (int i = 0; i < count; i++) {
        CAIRN_TRY(cairn_check_view(name, tensors[i]));
        CAIRN_TRY(cairn_check_float(name, tensors[i]));
        CAIRN_TRY(cairn_check_shaped(name, tensors[i], tensors[0]->rank, tensors[0]->shape));
    }
    return CAIRN_OK;
}

cairn_status cairn_scratch_tensor(cairn_scratch *scratch, cairn_stream *stream, cairn_dtype dtype,
                                  int rank, const int64_t *shape, cairn_tensor *out) {
    CAIRN_TRY(cairn_tensor_allocate(stream, dtype, rank, shape, out));
    scratch->buffers[scratch->count++] = out->buffer;
    return CAIRN_OK;
}

cairn_status cairn_scratch_end(cairn_scratch *scratch, cairn_status status) {
    while (scratch->count > 0)
        cairn_buffer_free(scratch->buffers[--scratch->count]);
    return status;
}
