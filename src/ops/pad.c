/* Padding. Along each axis the output has up to three segments: before the input, the input, and
 * after it. One of each axis's segments make a box, which is a copy of some view of the input. */
#include <inttypes.h>

#include "cairn/image.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

/* The input's own segment comes first, so that a gradient's borders are added to it. */
enum { INSIDE, BEFORE, AFTER, SEGMENTS };

/* `length` outputs from `start` on, which are the inputs from `source` on, `step` apart. */
typedef struct segment {
    int64_t start, length, source, step;
} segment;

typedef struct padding {
    const char *name;
    cairn_stream *stream;
    cairn_padding_mode mode;
    cairn_value value;
    bool is_backward, crops;
    segment segments[CAIRN_MAX_RANK][SEGMENTS];
} padding;

static cairn_status check_reach(const padding *self, int axis, int64_t size, int64_t count) {
    int64_t most = self->mode == CAIRN_PAD_REFLECT    ? size - 1
                   : self->mode == CAIRN_PAD_CIRCULAR ? size
                   : self->mode == CAIRN_PAD_CONSTANT ? INT64_MAX
                   : size > 0                         ? INT64_MAX
                                                      : 0;
    CAIRN_REQUIRE(count <= cairn_max(most, 0),
                  "%s: in this mode, the %" PRId64 " elements of axis %d can be padded by %" PRId64
                  " at most, not %" PRId64,
                  self->name, cairn_max(size, 0), axis, cairn_max(most, 0), count);
    return CAIRN_OK;
}

static cairn_status cut_axis(padding *self, int axis, int64_t size, int64_t padded,
                             int64_t before) {
    CAIRN_REQUIRE(before >= -CAIRN_MAX_ELEMENTS && before <= CAIRN_MAX_ELEMENTS,
                  "%s: a padding of %" PRId64 " is too large", self->name, before);
    int64_t after = padded - size - before;
    int64_t begin = cairn_clamp(before, 0, padded);
    int64_t end = cairn_clamp(before + size, 0, padded);
    segment *own = self->segments[axis];
    own[INSIDE] = (segment){begin, end - begin, begin - before, 1};
    own[BEFORE] = (segment){0, begin, 0, 0};
    own[AFTER] = (segment){end, padded - end, size - 1, 0};
    self->crops |= end - begin < size;
    if (self->mode == CAIRN_PAD_REFLECT) {
        own[BEFORE].source = before;
        own[AFTER].source = 2 * (size - 1) - (end - before);
        own[BEFORE].step = own[AFTER].step = -1;
    } else if (self->mode == CAIRN_PAD_CIRCULAR) {
        size += cairn_min(before, 0) + cairn_min(after, 0);
        own[BEFORE].source = size - before;
        own[AFTER].source = cairn_max(-before, 0);
        own[BEFORE].step = own[AFTER].step = 1;
    }
    return check_reach(self, axis, size, cairn_max(before, after));
}

static cairn_status describe(padding *self, const cairn_tensor *padded, const cairn_tensor *input,
                             const int64_t *before) {
    const char *name = self->name;
    CAIRN_CHECK_TENSORS(name, padded, input);
    CAIRN_REQUIRE((unsigned)self->mode <= CAIRN_PAD_CIRCULAR, "%s: %d is not a mode of padding",
                  name, (int)self->mode);
    CAIRN_REQUIRE(before || input->rank == 0, "%s: the padding is NULL", name);
    CAIRN_REQUIRE(padded->rank == input->rank, "%s: the shape %s cannot be padded to %s", name,
                  CAIRN_SHAPE_OF(input), CAIRN_SHAPE_OF(padded));
    CAIRN_REQUIRE(!cairn_views_may_overlap(padded, input), "%s: the output overlaps the input",
                  name);
    CAIRN_TRY(cairn_check_writable(name, self->is_backward ? input : padded));
    for (int axis = 0; axis < input->rank; axis++)
        CAIRN_TRY(cut_axis(self, axis, input->shape[axis], padded->shape[axis], before[axis]));
    return cairn_stream_check(self->stream);
}

static void write_accumulation(cairn_writer *w) {
    enum { SUM, OLD, GRAD };
    work_like(w, SUM);
    if (variant(w))
        put(w, SUM, plus(w, as_type(w, raw(w, OLD), CAIRN_F64), row_sum(w, get(w, GRAD))));
    else
        put(w, SUM, plus(w, get(w, OLD), get(w, GRAD)));
}

/* A replicated edge has one element where its gradient has many. */
static cairn_status accumulate(const padding *self, const cairn_tensor *sum,
                               const cairn_tensor *grad) {
    uint32_t reduced = 0;
    for (int axis = 0; axis < grad->rank; axis++)
        reduced |= (uint32_t)(sum->shape[axis] != grad->shape[axis]) << axis;
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, self->name, write_accumulation, reduced != 0, grad, reduced);
    cairn_kernel_output(&kernel, sum, reduced ? CAIRN_PER_ROW : CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, sum);
    cairn_kernel_input(&kernel, grad);
    return cairn_kernel_launch(&kernel, self->stream, NULL);
}

/* Visits the boxes within two views whose axes before `axis` have been narrowed to segments. A
 * constant border needs no more cuts. */
static cairn_status visit_boxes(const padding *self, const cairn_tensor *padded,
                                const cairn_tensor *input, int axis, bool is_border) {
    if (is_border && self->mode == CAIRN_PAD_CONSTANT)
        return self->is_backward ? CAIRN_OK : cairn_fill(self->stream, padded, self->value);
    if (axis == padded->rank && !self->is_backward)
        return cairn_copy(self->stream, padded, input);
    if (axis == padded->rank)
        return is_border ? accumulate(self, input, padded)
                         : cairn_copy(self->stream, input, padded);
    for (int i = 0; i < SEGMENTS; i++) {
        const segment *own = &self->segments[axis][i];
        if (own->length == 0)
            continue;
        cairn_tensor box = *padded;
        box.offset += own->start * box.strides[axis];
        box.shape[axis] = own->length;
        cairn_tensor source = *input;
        source.offset += own->source * source.strides[axis];
        source.shape[axis] = own->step == 0 ? 1 : own->length;
        source.strides[axis] *= own->step;
        CAIRN_TRY(visit_boxes(self, &box, &source, axis + 1, is_border || i != INSIDE));
    }
    return CAIRN_OK;
}

cairn_status cairn_pad(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *input,
                       cairn_padding_mode mode, const int64_t *before, cairn_value value) {
    padding self = {.name = "pad", .stream = stream, .mode = mode, .value = value};
    CAIRN_TRY(describe(&self, out, input, before));
    CAIRN_REQUIRE(!value.tensor, "pad: the value should be a number");
    CAIRN_TRY(cairn_check_value(self.name, value));
    return cairn_view_count(out) > 0 ? visit_boxes(&self, out, input, 0, false) : CAIRN_OK;
}

/* 16-bit floats are summed in a float32 temporary, and rounded once. */
static cairn_status gather_gradient(const padding *self, cairn_scratch *scratch,
                                    const cairn_tensor *grad_input, const cairn_tensor *grad_out) {
    bool widens =
        cairn_dtype_is_16_bit_float(grad_input->dtype) && self->mode != CAIRN_PAD_CONSTANT;
    cairn_tensor sums = *grad_input;
    if (widens)
        CAIRN_TRY(cairn_scratch_tensor(scratch, self->stream, CAIRN_FLOAT32, grad_input->rank,
                                       grad_input->shape, &sums));
    if (self->crops)
        CAIRN_TRY(cairn_fill(self->stream, &sums, cairn_integer_value(0)));
    if (cairn_view_count(grad_out) > 0)
        CAIRN_TRY(visit_boxes(self, grad_out, &sums, 0, false));
    return widens ? cairn_copy(self->stream, grad_input, &sums) : CAIRN_OK;
}

cairn_status cairn_pad_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                const cairn_tensor *grad_out, cairn_padding_mode mode,
                                const int64_t *before) {
    padding self = {.name = "pad_backward", .stream = stream, .mode = mode, .is_backward = true};
    CAIRN_TRY(describe(&self, grad_out, grad_input, before));
    CAIRN_TRY(cairn_check_float(self.name, grad_input));
    CAIRN_TRY(cairn_check_float(self.name, grad_out));
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, gather_gradient(&self, &scratch, grad_input, grad_out));
}
