/* Finding the elements that are not 0. Each chunk of them is counted, and a stable sort of the
 * chunk's truth values then gives their positions, at the place that the counts say. */
#include <stdlib.h>

#include "cairn/graph.h"
#include "cairn/index.h"
#include "cairn/reduce.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

/* A sort needs its whole line in RAM. This many positions fill one of the pager's pages. */
enum { CHUNK = 1 << 18 };

static const char name[] = "nonzero";

typedef struct search {
    cairn_stream *stream;
    const cairn_tensor *input;
    cairn_tensor mask; /* the input's truth values, as one line */
    int64_t chunks;
    int64_t *counts;
    cairn_scratch scratch;
} search;

static bool is_a_mask_already(const cairn_tensor *input) {
    cairn_tensor dense = *input;
    cairn_set_dense_strides(&dense);
    return input->dtype == CAIRN_BOOL && cairn_views_coincide(input, &dense);
}

static cairn_status make_mask(search *self) {
    const cairn_tensor *input = self->input;
    cairn_tensor mask = *input;
    if (!is_a_mask_already(input)) {
        CAIRN_TRY(cairn_scratch_tensor(&self->scratch, self->stream, CAIRN_BOOL, input->rank,
                                       input->shape, &mask));
        CAIRN_TRY(cairn_copy(self->stream, &mask, input));
    }
    self->mask =
        (cairn_tensor){mask.buffer, mask.offset, CAIRN_BOOL, 1, {cairn_view_count(input)}, {1}};
    return CAIRN_OK;
}

static cairn_tensor part_of(const cairn_tensor *line, int64_t start, int64_t length) {
    cairn_tensor part = *line;
    part.offset += start * line->strides[0];
    part.shape[0] = cairn_min(length, line->shape[0] - start);
    return part;
}

static void write_count(cairn_writer *w) {
    enum { OUT, MASK };
    put(w, OUT, row_sum(w, raw(w, MASK)));
}

static cairn_status count_chunks(search *self) {
    cairn_tensor counts;
    CAIRN_TRY(
        cairn_scratch_tensor(&self->scratch, self->stream, CAIRN_INT64, 1, &self->chunks, &counts));
    for (int64_t i = 0; i < self->chunks; i++) {
        cairn_tensor chunk = part_of(&self->mask, i * CHUNK, CHUNK);
        cairn_tensor count = part_of(&counts, i, 1);
        cairn_kernel kernel;
        cairn_kernel_begin(&kernel, name, write_count, 0, &chunk, 1);
        cairn_kernel_output(&kernel, &count, CAIRN_PER_ROW);
        cairn_kernel_input(&kernel, &chunk);
        CAIRN_TRY(cairn_kernel_launch(&kernel, self->stream, NULL));
    }
    return cairn_tensor_read(self->stream, &counts, self->counts,
                             (size_t)self->chunks * sizeof *self->counts);
}

enum { IS_FIRST_AXIS = 1, IS_LAST_AXIS = 2 };

/* An integer division does not vectorise. With the half added, rounding cannot carry the product
 * past a whole number, for any position that a tensor can have. */
static cairn_ssa quotient(cairn_writer *w, cairn_ssa whole, cairn_ssa divisor) {
    cairn_ssa middle = plus(w, whole, number(w, 0.5));
    return unary(w, CAIRN_P_FLOOR, times(w, middle, reciprocal(w, divisor)));
}

static void write_coordinate(cairn_writer *w) {
    enum { OUT, POSITION, START, STEP, SIZE };
    w->type = CAIRN_F64;
    cairn_ssa place = plus(w, raw(w, POSITION), raw(w, START));
    if (!(variant(w) & IS_LAST_AXIS))
        place = quotient(w, working(w, place), get(w, STEP));
    if (!(variant(w) & IS_FIRST_AXIS)) {
        cairn_ssa laps = quotient(w, working(w, place), get(w, SIZE));
        place = minus(w, working(w, place), times(w, laps, get(w, SIZE)));
    }
    put(w, OUT, place);
}

static cairn_tensor column_of(const cairn_tensor *rows, int axis) {
    cairn_tensor column = *rows;
    column.offset += axis * rows->strides[1];
    column.rank = 1;
    return column;
}

/* The last column holds the positions in the chunk, until its own turn comes. */
static cairn_status list_chunk(const search *self, int64_t start, const cairn_tensor *rows) {
    const int last = self->input->rank - 1;
    const cairn_tensor chunk = part_of(&self->mask, start, CHUNK);
    const cairn_tensor positions = column_of(rows, last);
    CAIRN_TRY(cairn_sort(self->stream, NULL, &positions, &chunk, 0, true));
    for (int axis = 0; axis <= last && (last > 0 || start > 0); axis++) {
        const cairn_tensor column = column_of(rows, axis);
        cairn_kernel kernel;
        cairn_kernel_begin(&kernel, name, write_coordinate,
                           (axis == 0 ? IS_FIRST_AXIS : 0) | (axis == last ? IS_LAST_AXIS : 0),
                           &column, 0);
        cairn_kernel_output(&kernel, &column, CAIRN_PER_POINT);
        cairn_kernel_input(&kernel, &positions);
        cairn_kernel_integer(&kernel, start);
        cairn_kernel_integer(&kernel,
                             cairn_shape_count(last - axis, self->input->shape + axis + 1));
        cairn_kernel_integer(&kernel, self->input->shape[axis]);
        CAIRN_TRY(cairn_kernel_launch(&kernel, self->stream, NULL));
    }
    return CAIRN_OK;
}

static cairn_status find(search *self, cairn_provide_output provide, void *context) {
    int64_t shape[] = {0, self->input->rank};
    if (self->chunks > 0) {
        CAIRN_TRY(make_mask(self));
        CAIRN_TRY(count_chunks(self));
    }
    for (int64_t i = 0; i < self->chunks; i++)
        shape[0] += self->counts[i];
    cairn_tensor out = {0};
    CAIRN_TRY(provide(context, shape[0], &out));
    CAIRN_TRY(cairn_check_view(name, &out));
    CAIRN_TRY(cairn_check_shaped(name, &out, 2, shape));
    CAIRN_TRY(cairn_check_writable(name, &out));
    CAIRN_REQUIRE(out.dtype == CAIRN_INT64, "%s: the output should be int64, not %s", name,
                  cairn_dtype_name(out.dtype));
    CAIRN_REQUIRE(!cairn_views_may_overlap(&out, self->input), "%s: the output overlaps the input",
                  name);
    for (int64_t i = 0, done = 0; i < self->chunks && shape[1] > 0; done += self->counts[i++]) {
        const cairn_tensor rows = part_of(&out, done, self->counts[i]);
        if (self->counts[i] > 0)
            CAIRN_TRY(list_chunk(self, i * CHUNK, &rows));
    }
    return CAIRN_OK;
}

cairn_status cairn_nonzero(cairn_stream *stream, cairn_provide_output provide, void *context,
                           const cairn_tensor *input) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_CHECK_TENSORS(name, input);
    CAIRN_REQUIRE(provide, "%s: the function that provides the output is NULL", name);
    if (cairn_stream_is_capturing(stream))
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "%s: cannot be captured, since its shape depends on the data", name);
    search self = {stream, input, .chunks = (cairn_view_count(input) + CHUNK - 1) / CHUNK};
    self.counts = calloc((size_t)self.chunks + 1, sizeof *self.counts);
    if (!self.counts)
        return CAIRN_NO_HEAP("nonzero's counts");
    const char *label = cairn_set_op_label(cairn_op_label_or(name));
    cairn_status status = find(&self, provide, context);
    cairn_set_op_label(label);
    free(self.counts);
    return cairn_scratch_end(&self.scratch, status);
}
