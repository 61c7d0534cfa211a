/* The audit of the ops on images: their windows, methods and steps. */
#include "ir/convolution.h"
#include "ir/resampling.h"
#include "model/audit_parts.h"

static bool is_image(const cairn_op *op, int operand) {
    return cairn_op_tensor(op, operand)->rank == CAIRN_IMAGE_RANK;
}

static bool has_small_steps(cairn_window window) {
    return cairn_is_within(window.taps, 1, INT32_MAX) &&
           cairn_is_within(window.stride, 1, INT32_MAX) &&
           cairn_is_within(window.dilation, 1, INT32_MAX);
}

/* The input has been narrowed to what the windows reach. */
static bool window_fits(cairn_window window, int64_t inputs, int64_t outputs) {
    const int64_t most = 2 * CAIRN_MAX_ELEMENTS;
    if (!has_small_steps(window) || outputs < 1 || outputs - 1 > most / window.stride ||
        (window.taps - 1) * window.dilation > most ||
        !cairn_is_within(window.padding, inputs > 0 ? 0 : -most, most))
        return false;
    return inputs <= cairn_max(cairn_window_span(window, outputs) - window.padding, 0);
}

cairn_status cairn_audit_convolution(const cairn_op *op) {
    const cairn_convolution_attributes *own = &op->convolution;
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_MATMUL_A);
    const cairn_tensor *weight = cairn_op_tensor(op, CAIRN_MATMUL_B);
    CAIRN_REQUIRE(is_image(op, CAIRN_MATMUL_OUT) && is_image(op, CAIRN_MATMUL_A) &&
                      weight->rank == 2,
                  "%s: it needs two images and a matrix", op->name);
    CAIRN_REQUIRE(weight->shape[0] <= CAIRN_MAX_CONVOLUTION_K, "%s: it sums over 2^24 products",
                  op->name);
    int64_t inputs = weight->shape[0];
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++) {
        const cairn_window window = own->windows[axis];
        CAIRN_REQUIRE(window_fits(window, input->shape[1 + axis], out->shape[1 + axis]) &&
                          inputs >= window.taps && inputs % window.taps == 0,
                      "%s: the window of axis %d does not fit its tensors", op->name, axis);
        inputs /= window.taps;
    }
    const bool is_depthwise =
        inputs == 1 && input->shape[CAIRN_CHANNEL_AXIS] == out->shape[CAIRN_CHANNEL_AXIS];
    enum { LEAST_WINOGRAD_INPUTS = 16 };
    CAIRN_REQUIRE(own->method == CAIRN_WINOGRAD
                      ? out->dtype == CAIRN_FLOAT32 && inputs >= LEAST_WINOGRAD_INPUTS
                      : own->method == (is_depthwise ? CAIRN_DEPTHWISE : CAIRN_IMPLICIT_GEMM),
                  "%s: its method does not suit its tensors", op->name);
    return CAIRN_OK;
}

static bool has_no_window(const cairn_resampled_axis *axis) {
    const cairn_window window = axis->window;
    return (window.taps | window.stride | window.dilation | window.padding) == 0;
}

/* Only an axis that the caller's image lacked is adaptive among axes that have windows. */
static bool pools_along(const cairn_resample_attributes *own, const cairn_resampled_axis *axis) {
    if (has_no_window(&own->axes[CAIRN_SPATIAL_AXES - 1]))
        return has_no_window(axis);
    if (has_no_window(axis))
        return axis->inputs == 1 && axis->outputs == 1;
    return has_small_steps(axis->window) &&
           cairn_is_within(axis->window.padding, 0, CAIRN_MAX_PIXELS) &&
           (own->filter == CAIRN_FILTER_MAX || axis->window.dilation == 1);
}

static bool has_pixels(const cairn_op *op, int operand) {
    return is_image(op, operand) &&
           cairn_is_within(
               cairn_shape_count(CAIRN_SPATIAL_AXES, cairn_op_tensor(op, operand)->shape + 1), 1,
               CAIRN_MAX_PIXELS);
}

cairn_status cairn_audit_resample(const cairn_op *op) {
    const cairn_resample_attributes *own = &op->resample;
    CAIRN_REQUIRE(has_pixels(op, CAIRN_RESAMPLE_OUT) && has_pixels(op, CAIRN_RESAMPLE_SOURCE),
                  "%s: its images should have from 1 to 2^31 - 1 pixels", op->name);
    CAIRN_REQUIRE(
        (unsigned)own->filter <= CAIRN_FILTER_CUBIC &&
            (!own->align_corners || cairn_filter_blends(own->filter)) &&
            (own->filter == CAIRN_FILTER_AVERAGE || (!own->counts_padding && own->divisor == 0)),
        "%s: its options do not suit its filter", op->name);
    for (int i = 0; i < CAIRN_SPATIAL_AXES; i++) {
        const cairn_resampled_axis *axis = &own->axes[i];
        const bool suits = cairn_filter_pools(own->filter)
                               ? pools_along(own, axis) && axis->step == 1
                               : has_no_window(axis) && axis->step >= 0 && axis->step <= 0x1p31F;
        CAIRN_REQUIRE(suits && axis->out_start == 0 && axis->source_start == 0,
                      "%s: axis %d has a window or a step that its filter cannot take", op->name,
                      i);
    }
    return CAIRN_OK;
}
