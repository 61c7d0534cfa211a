/* Ops that move or make elements, with no arithmetic on tensors. */
#include "ir/footprint.h"
#include "ops/checks.h"
#include "ops/copy_kernel.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "runtime/origin_copy.h"

enum { OUT };

cairn_status cairn_copy(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *input) {
    CAIRN_CHECK_TENSORS("copy", out, input);
    CAIRN_REQUIRE(cairn_view_broadcasts_to(input, out->rank, out->shape),
                  "copy: the shape %s does not broadcast to %s", CAIRN_SHAPE_OF(input),
                  CAIRN_SHAPE_OF(out));
    bool is_done = false;
    CAIRN_TRY(cairn_try_copying_origins(stream, out, input, &is_done));
    return is_done ? CAIRN_OK : cairn_copy_elements(stream, out, input, cairn_launch);
}

cairn_status cairn_fill(cairn_stream *stream, const cairn_tensor *out, cairn_value value) {
    CAIRN_TRY(cairn_check_view("fill", out));
    CAIRN_TRY(cairn_check_value("fill", value));
    return cairn_copy_value(stream, "fill", out, value, cairn_launch);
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
    enum { INPUT = 1, DIAGONAL_OF_POINT, DIAGONAL };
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
