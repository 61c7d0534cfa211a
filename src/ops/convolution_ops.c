#include "ops/convolution_ops.h"

#include "cairn/elementwise.h"
#include "cpu/ops/convolution/kernel_choice.h"
#include "ops/launch.h"
#include "ops/scratch.h"

enum {
    CHANNELS = CAIRN_CHANNEL_AXIS,
    /* The pixels of a weight gradient's box: one K block of a GEMM, or what L1 holds of a depthwise
     * block. */
    BOX_PIXELS = 384,
    DEPTHWISE_BOX_PIXELS = 512
};

static const int taps_inside[] = {CHANNELS, 1, 2, 3};
static const int taps_outside[] = {1, 2, 3, CHANNELS};

/* Whether these axes, outermost first, can be walked as one, and its stride. */
static bool join_axes(const cairn_tensor *view, const int *axes, int count, int64_t *stride) {
    int64_t size = 1;
    *stride = 1;
    for (int i = count - 1; i >= 0; i--) {
        if (view->shape[axes[i]] == 1)
            continue;
        if (size == 1)
            *stride = view->strides[axes[i]];
        else if (view->strides[axes[i]] != *stride * size)
            return false;
        size *= view->shape[axes[i]];
    }
    return true;
}

/* The weight image as [K, output channels], if it is one in this order. */
static bool as_matrix(const cairn_tensor *weight, const int *order, cairn_tensor *matrix) {
    *matrix = *weight;
    matrix->rank = 2;
    matrix->shape[0] = cairn_view_count(weight) / weight->shape[0];
    matrix->shape[1] = weight->shape[0];
    matrix->strides[1] = weight->strides[0];
    return join_axes(weight, order, CHANNELS, &matrix->strides[0]);
}

static int64_t tap_count(const cairn_tensor *weight) {
    return cairn_shape_count(CAIRN_SPATIAL_AXES, weight->shape + 1);
}

/* Whether K should have its channels innermost, so that they can be multiplied in pairs. With few
 * pixels, that does not repay copying the weight. */
static bool wants_pairs(const cairn_tensor *out, int64_t inputs) {
    enum { LEAST_PIXELS = 96 };
    return cairn_may_pair_channels(out->dtype, inputs) &&
           cairn_shape_count(CHANNELS, out->shape) >= LEAST_PIXELS;
}

/* A temporary for a weight image, in PyTorch's usual order. */
static cairn_status plain_weight(cairn_scratch *scratch, cairn_stream *stream,
                                 const cairn_tensor *like, cairn_tensor *out) {
    const int64_t *own = like->shape;
    const int64_t shape[] = {own[0], own[CHANNELS], own[1], own[2], own[3]};
    cairn_tensor plain;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, like->dtype, CAIRN_IMAGE_RANK, shape, &plain));
    *out = cairn_as_image(&plain);
    return CAIRN_OK;
}

/* The input is narrowed to what the windows reach, as each of the op's tiles will be. */
static cairn_op begin_op(cairn_opcode opcode, cairn_operand *operands, const cairn_tensor *input,
                         const cairn_tensor *pixels, const cairn_window *windows) {
    cairn_op op = {.opcode = opcode, .name = "convolution", .operands = operands};
    operands[CAIRN_MATMUL_A] = cairn_operand_of(input, CAIRN_READ);
    for (int axis = 1; axis < CHANNELS; axis++)
        op.convolution.windows[axis - 1] = cairn_narrow_to_window(
            &operands[CAIRN_MATMUL_A].tensor, axis, windows[axis - 1], 0, pixels->shape[axis]);
    return op;
}

static cairn_convolution_method direct_method(const cairn_op *op) {
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    return sizes.inputs == 1 && sizes.outputs == 1 ? CAIRN_DEPTHWISE : CAIRN_IMPLICIT_GEMM;
}

/* The costs are in products, for each pair of an input and an output channel. */
static bool winograd_wins(const cairn_op *op) {
    enum { PRODUCTS = 36, PER_INPUT = 300, PER_OUTPUT = 250, PER_WEIGHT = 170, SQUARES = 40 };
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    if (out->dtype != CAIRN_FLOAT32 || !cairn_suits_winograd(op))
        return false;
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    int64_t squares = out->shape[0] * out->shape[1] *
                      cairn_ceil_div(out->shape[2], CAIRN_WINOGRAD_SIDE) *
                      cairn_ceil_div(out->shape[3], CAIRN_WINOGRAD_SIDE);
    int64_t cost = squares * (PRODUCTS + PER_INPUT / sizes.outputs + PER_OUTPUT / sizes.inputs) +
                   cairn_ceil_div(squares, SQUARES) * PER_WEIGHT;
    return sizes.inputs >= 16 &&
           5 * cost < 4 * sizes.taps * cairn_shape_count(CHANNELS, out->shape);
}

/* From the wide image to the narrow one, with a weight that is a matrix already. */
static cairn_status launch_convolution(cairn_stream *stream, const cairn_convolution_parts *parts,
                                       bool taps_are_inner) {
    cairn_operand operands[CAIRN_MATMUL_OPERANDS] = {
        [CAIRN_MATMUL_OUT] = cairn_operand_of(&parts->narrow, CAIRN_WRITE),
        [CAIRN_MATMUL_B] = cairn_operand_of(&parts->weight, CAIRN_READ),
        [CAIRN_MATMUL_BIAS] = cairn_operand_of(parts->bias, CAIRN_READ)};
    cairn_op op =
        begin_op(CAIRN_OP_CONVOLUTION, operands, &parts->wide, &parts->narrow, parts->windows);
    op.operand_count = CAIRN_MATMUL_OPERANDS;
    op.convolution.taps_are_inner = taps_are_inner;
    op.convolution.method =
        parts->allows_winograd && winograd_wins(&op) ? CAIRN_WINOGRAD : direct_method(&op);
    return cairn_launch(stream, &op, NULL);
}

static cairn_status convolve(cairn_stream *stream, cairn_scratch *scratch,
                             const cairn_convolution_parts *given) {
    cairn_convolution_parts parts = *given;
    const bool taps_are_inner = !wants_pairs(&given->narrow, given->weight.shape[CHANNELS]);
    const int *order = taps_are_inner ? taps_inside : taps_outside;
    if (as_matrix(&given->weight, order, &parts.weight))
        return launch_convolution(stream, &parts, taps_are_inner);
    if (cairn_strides_may_matter() && as_matrix(&given->weight, taps_outside, &parts.weight))
        return launch_convolution(stream, &parts, false);
    cairn_tensor copy = given->weight;
    CAIRN_TRY(taps_are_inner ? plain_weight(scratch, stream, &given->weight, &copy)
                             : cairn_scratch_tensor(scratch, stream, copy.dtype, copy.rank,
                                                    given->weight.shape, &copy));
    CAIRN_TRY(cairn_copy(stream, &copy, &given->weight));
    as_matrix(&copy, order, &parts.weight);
    return launch_convolution(stream, &parts, taps_are_inner);
}

cairn_status cairn_convolve_to_narrow(cairn_stream *stream, const cairn_convolution_parts *parts) {
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, convolve(stream, &scratch, parts));
}

cairn_status cairn_fill_with_bias(cairn_stream *stream, const cairn_tensor *image,
                                  const cairn_tensor *bias) {
    return bias ? cairn_copy(stream, image, bias)
                : cairn_fill(stream, image, cairn_integer_value(0));
}

/* Along an axis, the wide pixels that are a stride apart form a phase. They all meet the same few
 * taps, and are a plain convolution of the narrow image with those, reversed. */

static int64_t tap_period(cairn_window window) {
    int64_t divisor = window.stride;
    for (int64_t other = window.dilation; other > 0;) {
        int64_t rest = divisor % other;
        divisor = other;
        other = rest;
    }
    return window.stride / divisor;
}

/* Of those that meet any tap. */
static int64_t phase_count(cairn_window window) {
    return cairn_min(window.taps, tap_period(window));
}

/* Narrows one axis to the phase whose first tap is `tap`. False if that has no pixel. */
static bool enter_phase(cairn_convolution_parts *parts, int axis, int64_t tap) {
    cairn_window *window = &parts->windows[axis - 1];
    const int64_t stride = window->stride;
    const int64_t period = tap_period(*window);
    const int64_t taps = cairn_ceil_div(window->taps - tap, period);
    const int64_t reach = tap * window->dilation - window->padding;
    const int64_t first = (reach % stride + stride) % stride;
    const int64_t dilation = window->dilation / (stride / period);
    if (first >= parts->wide.shape[axis])
        return false;
    *window = (cairn_window){taps, 1, dilation, (taps - 1) * dilation - (first - reach) / stride};
    parts->wide.offset += first * parts->wide.strides[axis];
    parts->wide.shape[axis] = cairn_ceil_div(parts->wide.shape[axis] - first, stride);
    parts->wide.strides[axis] *= parts->wide.shape[axis] > 1 ? stride : 1;
    parts->weight.offset += (tap + (taps - 1) * period) * parts->weight.strides[axis];
    parts->weight.shape[axis] = taps;
    parts->weight.strides[axis] *= taps > 1 ? -period : 1;
    return true;
}

/* The weight as [a group's narrow channels, taps..., groups, a group's wide channels]. */
static cairn_tensor regrouped(const cairn_convolution_parts *parts) {
    cairn_tensor weight = cairn_view_unsqueezed(&parts->weight, CHANNELS);
    weight.shape[CHANNELS] = parts->wide.shape[CHANNELS] / parts->weight.shape[CHANNELS];
    weight.shape[0] /= weight.shape[CHANNELS];
    weight.strides[CHANNELS] = weight.shape[0] * weight.strides[0];
    return weight;
}

static cairn_status convolve_phase(cairn_stream *stream, cairn_scratch *scratch,
                                   const cairn_convolution_parts *phase) {
    static const int axes[] = {0, 1, 2, 3, CHANNELS, CHANNELS + 1};
    cairn_tensor weight = regrouped(phase);
    const bool taps_are_inner = !wants_pairs(&phase->wide, weight.shape[0]);
    for (int axis = 0; !taps_are_inner && axis < CAIRN_SPATIAL_AXES; axis++)
        CAIRN_TRY(cairn_tensor_transpose(&weight, axis, axis + 1, &weight));
    int64_t strides[2];
    if (!join_axes(&weight, axes, CHANNELS, &strides[0]) ||
        !join_axes(&weight, axes + CHANNELS, 2, &strides[1])) {
        cairn_tensor source = weight;
        CAIRN_TRY(cairn_scratch_tensor(scratch, stream, source.dtype, source.rank, source.shape,
                                       &weight));
        CAIRN_TRY(cairn_copy(stream, &weight, &source));
        strides[0] = phase->wide.shape[CHANNELS];
        strides[1] = 1;
    }
    cairn_convolution_parts parts = *phase;
    parts.wide = phase->narrow;
    parts.narrow = phase->wide;
    parts.weight =
        (cairn_tensor){weight.buffer,
                       weight.offset,
                       weight.dtype,
                       2,
                       {cairn_shape_count(CHANNELS, weight.shape), phase->wide.shape[CHANNELS]},
                       {strides[0], strides[1]}};
    return launch_convolution(stream, &parts, taps_are_inner);
}

static cairn_status convolve_phases(cairn_stream *stream, const cairn_convolution_parts *parts,
                                    int axis) {
    if (axis == CHANNELS) {
        cairn_scratch scratch = {0};
        return cairn_scratch_end(&scratch, convolve_phase(stream, &scratch, parts));
    }
    for (int64_t tap = 0; tap < phase_count(parts->windows[axis - 1]); tap++) {
        cairn_convolution_parts phase = *parts;
        if (enter_phase(&phase, axis, tap))
            CAIRN_TRY(convolve_phases(stream, &phase, axis + 1));
    }
    return CAIRN_OK;
}

cairn_status cairn_convolve_to_wide(cairn_stream *stream, const cairn_convolution_parts *parts) {
    bool has_gaps = false;
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++)
        has_gaps |= phase_count(parts->windows[axis]) < parts->windows[axis].stride;
    if (has_gaps)
        CAIRN_TRY(cairn_fill_with_bias(stream, &parts->wide, parts->bias));
    return convolve_phases(stream, parts, 1);
}

static cairn_status launch_weight_gradient(cairn_stream *stream,
                                           const cairn_convolution_parts *parts,
                                           const cairn_tensor *weight, int64_t tap_stride) {
    cairn_tensor out = {weight->buffer,
                        weight->offset,
                        weight->dtype,
                        3,
                        {weight->shape[CHANNELS], tap_count(weight), weight->shape[0]},
                        {weight->strides[CHANNELS], tap_stride, weight->strides[0]}};
    cairn_operand operands[CAIRN_MATMUL_BIAS] = {
        [CAIRN_MATMUL_OUT] = cairn_operand_of(&out, CAIRN_WRITE),
        [CAIRN_MATMUL_B] = cairn_operand_of(&parts->narrow, CAIRN_READ)};
    cairn_op op =
        begin_op(CAIRN_OP_WEIGHT_GRADIENT, operands, &parts->wide, &parts->narrow, parts->windows);
    op.operand_count = CAIRN_LENGTH(operands);
    op.convolution.taps_are_inner = cairn_abs(out.strides[1]) <= cairn_abs(out.strides[0]);
    op.convolution.method = direct_method(&op);
    int64_t pixels = op.convolution.method == CAIRN_DEPTHWISE ? DEPTHWISE_BOX_PIXELS : BOX_PIXELS;
    cairn_fit_box(parts->narrow.shape,
                  cairn_min(pixels, CAIRN_MAX_CONVOLUTION_K / (out.shape[0] * out.shape[1])),
                  op.convolution.box);
    return cairn_launch(stream, &op, NULL);
}

static cairn_status sum_into_weight(cairn_stream *stream, cairn_scratch *scratch,
                                    const cairn_convolution_parts *parts) {
    int64_t tap_stride = 1;
    if (join_axes(&parts->weight, taps_outside, CAIRN_SPATIAL_AXES, &tap_stride))
        return launch_weight_gradient(stream, parts, &parts->weight, tap_stride);
    cairn_tensor sums;
    CAIRN_TRY(plain_weight(scratch, stream, &parts->weight, &sums));
    CAIRN_TRY(launch_weight_gradient(stream, parts, &sums, 1));
    return cairn_copy(stream, &parts->weight, &sums);
}

cairn_status cairn_convolve_to_weight(cairn_stream *stream, const cairn_convolution_parts *parts) {
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, sum_into_weight(stream, &scratch, parts));
}
