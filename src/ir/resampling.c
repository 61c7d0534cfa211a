#include "ir/resampling.h"

#include <math.h>

#include "ir/iteration.h"
#include "ir/validate.h"

static cairn_interval within(cairn_interval interval, int64_t size) {
    return (cairn_interval){cairn_clamp(interval.begin, 0, size),
                            cairn_clamp(interval.end, 0, size)};
}

/* With the padding. */
static cairn_interval window_of(const cairn_resampled_axis *axis, int64_t output) {
    if (axis->window.taps == 0)
        return (cairn_interval){output * axis->inputs / axis->outputs,
                                cairn_ceil_div((output + 1) * axis->inputs, axis->outputs)};
    int64_t begin = output * axis->window.stride - axis->window.padding;
    return (cairn_interval){begin, begin + cairn_window_span(axis->window, 1)};
}

/* Places are worked out in float32, so that they round as PyTorch's do. */
static int64_t input_at(const cairn_resampled_axis *axis, float place) {
    return place < (float)axis->inputs ? cairn_min((int64_t)floorf(place), axis->inputs - 1)
                                       : axis->inputs - 1;
}

/* Keys's cubic convolution kernel, with a = -3/4. */
static float cubic(float distance, bool is_inner) {
    const float a = -0.75F;
    return is_inner ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                    : ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

/* A tap that lies outside the input gives its weight to the edge. */
static cairn_interval blend(const cairn_resample_attributes *resample,
                            const cairn_resampled_axis *axis, int64_t output, float *weights) {
    bool is_cubic = resample->filter == CAIRN_FILTER_CUBIC;
    float place = resample->align_corners ? axis->step * (float)output
                                          : fmaf(axis->step, (float)output + 0.5F, -0.5F);
    place = is_cubic || place > 0 ? place : 0;
    int64_t left = input_at(axis, place);
    float past = place - (float)left;
    past = past < 0 ? 0 : past < 1 ? past : 1;
    int64_t first = left - is_cubic;
    int64_t taps = is_cubic ? 4 : 2;
    cairn_interval inputs = within((cairn_interval){first, first + taps}, axis->inputs);
    for (int64_t tap = 0; weights && tap < CAIRN_MAX_INTERPOLATED_TAPS; tap++)
        weights[tap] = 0;
    for (int64_t tap = 0; weights && tap < taps; tap++) {
        float distance = fabsf((float)(tap - is_cubic) - past);
        weights[cairn_clamp(first + tap, inputs.begin, inputs.end - 1) - inputs.begin] +=
            is_cubic ? cubic(distance, tap == 1 || tap == 2)
            : tap    ? past
                     : 1 - past;
    }
    return inputs;
}

cairn_interval cairn_inputs_of(const cairn_resample_attributes *resample, int axis, int64_t output,
                               float weights[CAIRN_MAX_INTERPOLATED_TAPS]) {
    const cairn_resampled_axis *own = &resample->axes[axis];
    if (cairn_filter_pools(resample->filter))
        return within(window_of(own, output), own->inputs);
    if (resample->filter == CAIRN_FILTER_LINEAR && own->inputs == own->outputs) {
        if (weights)
            weights[0] = 1;
        return (cairn_interval){output, output + 1};
    }
    if (cairn_filter_blends(resample->filter))
        return blend(resample, own, output, weights);
    int64_t nearest = input_at(own, resample->filter == CAIRN_FILTER_NEAREST
                                        ? (float)output * own->step
                                        : (float)(((double)output + 0.5) * own->step));
    return (cairn_interval){nearest, nearest + 1};
}

int64_t cairn_window_count(const cairn_resample_attributes *resample, int axis, int64_t output) {
    const cairn_resampled_axis *own = &resample->axes[axis];
    cairn_interval window = window_of(own, output);
    int64_t padding = resample->counts_padding ? own->window.padding : 0;
    int64_t count =
        cairn_min(window.end, own->inputs + padding) - cairn_max(window.begin, -padding);
    return cairn_max(count, 1);
}

/* The first output whose inputs end, or begin, after `input`. */
static int64_t first_output_past(const cairn_resample_attributes *resample, int axis, int64_t input,
                                 bool by_end) {
    int64_t low = 0;
    int64_t high = resample->axes[axis].outputs;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        cairn_interval inputs = cairn_inputs_of(resample, axis, middle, NULL);
        if ((by_end ? inputs.end : inputs.begin) > input)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

cairn_interval cairn_source_of(const cairn_resample_attributes *resample, int axis,
                               cairn_interval written) {
    if (!resample->is_backward)
        return (cairn_interval){cairn_inputs_of(resample, axis, written.begin, NULL).begin,
                                cairn_inputs_of(resample, axis, written.end - 1, NULL).end};
    return (cairn_interval){first_output_past(resample, axis, written.begin, true),
                            first_output_past(resample, axis, written.end - 1, false)};
}

cairn_status cairn_validate_resample(const cairn_op *op) {
    const cairn_resample_attributes *resample = &op->resample;
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_RESAMPLE_OUT);
    const cairn_tensor *source = cairn_op_tensor(op, CAIRN_RESAMPLE_SOURCE);
    cairn_tensor input = *out;
    cairn_tensor output = *out;
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++) {
        input.shape[1 + axis] = resample->axes[axis].inputs;
        output.shape[1 + axis] = resample->axes[axis].outputs;
    }
    CAIRN_TRY(cairn_check_factor(op->name, source->dtype));
    CAIRN_TRY(cairn_require_like(op, "the input", CAIRN_RESAMPLE_SOURCE, source->dtype,
                                 CAIRN_IMAGE_RANK, (resample->is_backward ? output : input).shape));
    CAIRN_TRY(cairn_require_like(op, "the output", CAIRN_RESAMPLE_OUT, source->dtype,
                                 CAIRN_IMAGE_RANK, (resample->is_backward ? input : output).shape));
    bool needs_indices = resample->filter == CAIRN_FILTER_MAX && resample->is_backward;
    CAIRN_REQUIRE(cairn_op_has(op, CAIRN_RESAMPLE_INDICES) || !needs_indices,
                  "%s: a maximum's gradient needs the indices of its forward call", op->name);
    if (!cairn_op_has(op, CAIRN_RESAMPLE_INDICES))
        return CAIRN_OK;
    CAIRN_REQUIRE(resample->filter == CAIRN_FILTER_MAX, "%s: only a maximum has indices", op->name);
    return cairn_require_like(op, "the indices", CAIRN_RESAMPLE_INDICES, CAIRN_INT64,
                              CAIRN_IMAGE_RANK, output.shape);
}

static void narrow_axis(cairn_tensor *image, int axis, cairn_interval part) {
    image->offset += part.end > part.begin ? part.begin * image->strides[1 + axis] : 0;
    image->shape[1 + axis] = part.end - part.begin;
}

static void narrow_source(cairn_op *tile, const cairn_op *whole, const int64_t *starts,
                          const int64_t *sizes) {
    bool reads_indices = whole->resample.is_backward && cairn_op_has(whole, CAIRN_RESAMPLE_INDICES);
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++) {
        const cairn_resampled_axis *own = &whole->resample.axes[axis];
        const int64_t first = own->out_start + starts[1 + axis];
        cairn_interval written = {first, first + sizes[1 + axis]};
        cairn_interval read = cairn_source_of(&whole->resample, axis, written);
        tile->resample.axes[axis].out_start = written.begin;
        tile->resample.axes[axis].source_start = read.begin;
        read = (cairn_interval){read.begin - own->source_start, read.end - own->source_start};
        narrow_axis(&tile->operands[CAIRN_RESAMPLE_SOURCE].tensor, axis, read);
        if (reads_indices)
            narrow_axis(&tile->operands[CAIRN_RESAMPLE_INDICES].tensor, axis, read);
    }
}

/* The axes of OUT. */
void cairn_iterate_resample(const cairn_op *op, cairn_iteration_space *space) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_RESAMPLE_OUT);
    for (int number = 0; number < CAIRN_IMAGE_RANK; number++) {
        cairn_iteration_axis *axis = cairn_add_axis(space, out->shape[number], CAIRN_AXIS_PARALLEL);
        for (int i = 0; i < op->operand_count; i++)
            if (number == 0 || number == CAIRN_CHANNEL_AXIS ||
                op->operands[i].access == CAIRN_WRITE)
                cairn_follow_axis(axis, op, i, number);
    }
    space->narrow = narrow_source;
}
