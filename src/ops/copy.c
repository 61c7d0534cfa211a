/* Ops that move or make elements, with no arithmetic on tensors. */
#include <string.h>

#include "cairn/graph.h"
#include "ops/recipe.h"
#include "stream/startup.h"

/* The caller's memory up to this size is copied aside, so that the call need not wait for the
 * stream. A full ring of such copies holds 4 MiB. */
enum { STAGED_BYTES = 1024 };

enum { OUT, INPUT };

static void write_copy(cairn_writer *w) {
    put(w, OUT, raw(w, INPUT));
}

static cairn_status launch_copy(cairn_stream *stream, const char *name, const cairn_tensor *out,
                                cairn_value input) {
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_copy, 0, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_value(&kernel, input);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

/* Lent memory that is also pinned may have writes queued, which must come first. */
static bool is_worth_staging(cairn_stream *stream, const cairn_tensor *out,
                             const cairn_tensor *input) {
    if (!input->buffer || input->buffer->home != CAIRN_HOME_CALLER)
        return false;
    cairn_extent extent = cairn_view_extent(input);
    return extent.end > extent.begin && extent.end - extent.begin <= STAGED_BYTES &&
           out->buffer->home == CAIRN_HOME_DEVICE && cairn_runtime_queue_mode() > 0 &&
           !cairn_stream_is_capturing(stream) && !cairn_is_pinned(input->buffer->data);
}

static cairn_status copy_staged(cairn_stream *stream, const cairn_tensor *out,
                                const cairn_tensor *input) {
    cairn_extent extent = cairn_view_extent(input);
    cairn_tensor staged = *input;
    staged.offset -= extent.begin / cairn_dtype_bytes(input->dtype);
    CAIRN_TRY(cairn_buffer_allocate_pinned((size_t)(extent.end - extent.begin), &staged.buffer));
    memcpy(staged.buffer->data, input->buffer->data + extent.begin, staged.buffer->size);
    cairn_status status = launch_copy(stream, "copy", out, cairn_tensor_value(&staged));
    cairn_buffer_free(staged.buffer);
    return status;
}

/* Between equal dtypes, integers of the same size carry every bit, a NaN's too. Where the rows
 * allow it, several small elements go as one, which needs no widening. */
static void copy_as_bits(cairn_tensor *out, cairn_tensor *input) {
    int64_t bytes = cairn_dtype_bytes(out->dtype);
    if (out->dtype != input->dtype || bytes >= 4)
        return;
    out->dtype = input->dtype = bytes == 2 ? CAIRN_INT16 : CAIRN_UINT8;
    int64_t group = 4 / bytes;
    cairn_tensor *sides[] = {out, input};
    for (int side = 0; side < 2; side++) {
        const cairn_tensor *view = sides[side];
        int last = view->rank - 1;
        if (last < 0 || view->strides[last] != 1 || view->shape[last] % group != 0 ||
            view->shape[last] != out->shape[out->rank - 1] || view->offset % group != 0 ||
            (uintptr_t)view->buffer->data % 4 != 0)
            return;
        for (int axis = 0; axis < last; axis++)
            if (view->strides[axis] % group != 0)
                return;
    }
    for (int side = 0; side < 2; side++) {
        cairn_tensor *view = sides[side];
        view->dtype = CAIRN_INT32;
        view->offset /= group;
        view->shape[view->rank - 1] /= group;
        for (int axis = 0; axis < view->rank - 1; axis++)
            view->strides[axis] /= group;
    }
}

cairn_status cairn_copy(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *input) {
    CAIRN_CHECK_TENSORS("copy", out, input);
    CAIRN_REQUIRE(cairn_view_broadcasts_to(input, out->rank, out->shape),
                  "copy: the shape %s does not broadcast to %s", CAIRN_SHAPE_OF(input),
                  CAIRN_SHAPE_OF(out));
    if (cairn_view_count(out) == 0)
        return cairn_stream_check(stream);
    cairn_tensor to = *out;
    cairn_tensor from = *input;
    copy_as_bits(&to, &from);
    if (is_worth_staging(stream, &to, &from))
        return copy_staged(stream, &to, &from);
    return launch_copy(stream, "copy", &to, cairn_tensor_value(&from));
}

cairn_status cairn_fill(cairn_stream *stream, const cairn_tensor *out, cairn_value value) {
    CAIRN_TRY(cairn_check_view("fill", out));
    CAIRN_TRY(cairn_check_value("fill", value));
    return launch_copy(stream, "fill", out, value);
}

cairn_status cairn_concat(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *inputs,
                          int count, int axis) {
    CAIRN_TRY(cairn_check_view("concat", out));
    CAIRN_TRY(cairn_check_axis("concat", out, axis));
    CAIRN_REQUIRE(inputs && count > 0, "concat: needs at least one input");
    CAIRN_TRY(cairn_check_writable("concat", out));
    cairn_tensor part = *out;
    int64_t total = 0;
    for (int i = 0; i < count && total <= out->shape[axis]; i++) {
        CAIRN_TRY(cairn_check_view("concat", &inputs[i]));
        CAIRN_TRY(cairn_check_axis("concat", &inputs[i], axis));
        total += part.shape[axis] = inputs[i].shape[axis];
        CAIRN_TRY(cairn_check_shaped("concat", &inputs[i], part.rank, part.shape));
        CAIRN_REQUIRE(!cairn_views_may_overlap(out, &inputs[i]),
                      "concat: input %d overlaps the output", i);
    }
    CAIRN_REQUIRE(total == out->shape[axis], "concat: the inputs do not add up to shape %s",
                  CAIRN_SHAPE_OF(out));
    for (int i = 0; i < count; i++) {
        part.shape[axis] = inputs[i].shape[axis];
        if (cairn_view_count(&part) > 0)
            CAIRN_TRY(cairn_copy(stream, &part, &inputs[i]));
        part.offset += part.shape[axis] * part.strides[axis];
    }
    return CAIRN_OK;
}

static void write_arange(cairn_writer *w) {
    enum { POSITION = 1, START, STEP };
    bool real = dtype_of(w, START) == CAIRN_FLOAT64 || dtype_of(w, STEP) == CAIRN_FLOAT64;
    w->type = real ? CAIRN_F64 : CAIRN_I64;
    put(w, OUT, plus(w, get(w, START), times(w, get(w, STEP), get(w, POSITION))));
}

cairn_status cairn_arange(cairn_stream *stream, const cairn_tensor *out, cairn_value start,
                          cairn_value step) {
    CAIRN_TRY(cairn_check_view("arange", out));
    CAIRN_REQUIRE(!start.tensor && !step.tensor, "arange: the start and step should be numbers");
    CAIRN_TRY(cairn_check_value("arange", start));
    CAIRN_TRY(cairn_check_value("arange", step));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "arange", write_arange, 0, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_counter(&kernel, UINT32_MAX);
    cairn_kernel_value(&kernel, start);
    cairn_kernel_value(&kernel, step);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

static void write_triangle(cairn_writer *w) {
    enum { DIAGONAL_OF_POINT = 2, DIAGONAL };
    cairn_ssa own = raw(w, DIAGONAL_OF_POINT);
    cairn_ssa edge = raw(w, DIAGONAL);
    work_like(w, INPUT);
    cairn_ssa kept = variant(w) ? at_most(w, edge, own) : at_most(w, own, edge);
    put(w, OUT, choose(w, kept, get(w, INPUT), number(w, 0)));
}

cairn_status cairn_triangle(cairn_stream *stream, const cairn_tensor *out,
                            const cairn_tensor *input, bool upper, int64_t diagonal) {
    CAIRN_CHECK_TENSORS("triangle", out, input);
    CAIRN_REQUIRE(out->rank >= 2, "triangle: needs two axes or more");
    cairn_tensor diagonals = cairn_view_dense(CAIRN_INT64, 2, out->shape + out->rank - 2);
    diagonals.strides[0] = -1;
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "triangle", write_triangle, upper, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, input);
    cairn_kernel_index(&kernel, &diagonals);
    cairn_kernel_integer(&kernel, diagonal);
    return cairn_kernel_launch(&kernel, stream, NULL);
}
