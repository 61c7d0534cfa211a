/* Pooling and interpolation. Both are the resample op, except where a kernel does the same work,
 * since a kernel can be fused. */
#include <inttypes.h>
#include <math.h>

#include "cairn/graph.h"
#include "cairn/image.h"
#include "cairn/reduce.h"
#include "ir/resampling.h"
#include "ops/checks.h"
#include "ops/launch.h"

/* The forward op's images, or their gradients, as the caller gives them. */
typedef struct resampling {
    const char *name;
    const cairn_tensor *input, *output;
    cairn_resample_attributes attributes;
} resampling;

/* The attributes of the caller's spatial axis. An image with fewer has the last ones. */
static int image_axis(const resampling *self, int spatial) {
    return spatial + CAIRN_IMAGE_RANK - self->input->rank;
}

static cairn_status check_pixels(const char *name, const cairn_tensor *image) {
    int64_t pixels = cairn_shape_count(image->rank - 2, image->shape + 2);
    CAIRN_REQUIRE(pixels > 0, "%s: an image of shape %s has no pixels", name,
                  CAIRN_SHAPE_OF(image));
    if (pixels > CAIRN_MAX_PIXELS)
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "%s: an image of shape %s has 2^31 pixels or more",
                          name, CAIRN_SHAPE_OF(image));
    return CAIRN_OK;
}

static cairn_status measure_images(resampling *self) {
    const cairn_tensor *input = self->input;
    const cairn_tensor *output = self->output;
    CAIRN_CHECK_TENSORS(self->name, input, output);
    CAIRN_REQUIRE(input->rank > 2 && input->rank <= CAIRN_IMAGE_RANK &&
                      output->rank == input->rank && output->shape[0] == input->shape[0] &&
                      output->shape[1] == input->shape[1],
                  "%s: the shapes %s and %s should have the same batch and channels, and then one "
                  "to three axes",
                  self->name, CAIRN_SHAPE_OF(input), CAIRN_SHAPE_OF(output));
    CAIRN_REQUIRE(input->dtype == output->dtype, "%s: %s and %s should be one dtype", self->name,
                  cairn_dtype_name(input->dtype), cairn_dtype_name(output->dtype));
    CAIRN_TRY(check_pixels(self->name, input));
    CAIRN_TRY(check_pixels(self->name, output));
    cairn_tensor inputs = cairn_as_image(input);
    cairn_tensor outputs = cairn_as_image(output);
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++)
        self->attributes.axes[axis] = (cairn_resampled_axis){
            .inputs = inputs.shape[1 + axis], .outputs = outputs.shape[1 + axis], .step = 1};
    return CAIRN_OK;
}

static cairn_status launch(cairn_stream *stream, const resampling *self,
                           const cairn_tensor *indices) {
    bool is_backward = self->attributes.is_backward;
    cairn_operand operands[CAIRN_RESAMPLE_OPERANDS] = {
        {cairn_as_image(is_backward ? self->input : self->output), CAIRN_WRITE},
        {cairn_as_image(is_backward ? self->output : self->input), CAIRN_READ}};
    if (indices)
        operands[CAIRN_RESAMPLE_INDICES] =
            (cairn_operand){cairn_as_image(indices), is_backward ? CAIRN_READ : CAIRN_WRITE};
    cairn_op op = {.opcode = CAIRN_OP_RESAMPLE,
                   .name = self->name,
                   .operands = operands,
                   .operand_count = CAIRN_RESAMPLE_OPERANDS,
                   .resample = self->attributes};
    return cairn_launch(stream, &op, NULL);
}

static cairn_status check_window_number(const char *name, const char *what, int64_t value,
                                        int64_t least, int64_t most) {
    CAIRN_REQUIRE(value >= least && value <= most,
                  "%s: %s should be from %" PRId64 " to %" PRId64 ", not %" PRId64, name, what,
                  least, most, value);
    return CAIRN_OK;
}

static cairn_status describe_pooling(resampling *self, const cairn_pooling *pooling) {
    const char *name = self->name;
    CAIRN_REQUIRE(pooling, "%s: the description is NULL", name);
    CAIRN_REQUIRE((unsigned)pooling->kind <= CAIRN_AVERAGE_POOLING,
                  "%s: %d is not a kind of pooling", name, (int)pooling->kind);
    CAIRN_TRY(measure_images(self));
    CAIRN_CHECK_OPTIONAL(name, pooling->indices);
    CAIRN_TRY(cairn_check_shaped(name, pooling->indices, self->output->rank, self->output->shape));
    bool averages = pooling->kind == CAIRN_AVERAGE_POOLING;
    self->attributes.filter = averages ? CAIRN_FILTER_AVERAGE : CAIRN_FILTER_MAX;
    self->attributes.counts_padding = averages && pooling->counts_padding;
    self->attributes.divisor = averages ? pooling->divisor : 0;
    for (int i = 0; !pooling->is_adaptive && i < self->input->rank - 2; i++) {
        cairn_window window = {pooling->taps[i], pooling->stride[i], pooling->dilation[i],
                               pooling->padding[i]};
        CAIRN_TRY(check_window_number(name, "the taps", window.taps, 1, CAIRN_MAX_PIXELS));
        CAIRN_TRY(check_window_number(name, "a stride", window.stride, 1, CAIRN_MAX_PIXELS));
        CAIRN_TRY(check_window_number(name, "a padding", window.padding, 0, CAIRN_MAX_PIXELS));
        CAIRN_TRY(check_window_number(name, "a dilation", window.dilation, 1,
                                      averages ? 1 : CAIRN_MAX_PIXELS));
        self->attributes.axes[image_axis(self, i)].window = window;
    }
    return CAIRN_OK;
}

/* Whether the one output is the mean of all pixels. */
static bool is_global_average(const resampling *self, const cairn_pooling *pooling) {
    const cairn_resample_attributes *attributes = &self->attributes;
    bool is_so = attributes->filter == CAIRN_FILTER_AVERAGE && attributes->divisor == 0 &&
                 !pooling->indices && cairn_dtype_is_float(self->input->dtype);
    for (int axis = 0; is_so && axis < CAIRN_SPATIAL_AXES; axis++) {
        cairn_interval inputs = cairn_inputs_of(attributes, axis, 0, NULL);
        int64_t all = attributes->axes[axis].inputs;
        is_so = attributes->axes[axis].outputs == 1 && inputs.end - inputs.begin == all &&
                cairn_window_count(attributes, axis, 0) == all;
    }
    return is_so;
}

cairn_status cairn_pooling_forward(cairn_stream *stream, const cairn_tensor *out,
                                   const cairn_tensor *input, const cairn_pooling *pooling) {
    resampling self = {.name = "pooling", .input = input, .output = out};
    CAIRN_TRY(describe_pooling(&self, pooling));
    return is_global_average(&self, pooling) ? cairn_reduce(stream, CAIRN_MEAN, out, input)
                                             : launch(stream, &self, pooling->indices);
}

cairn_status cairn_pooling_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                    const cairn_tensor *grad_out, const cairn_pooling *pooling) {
    resampling self = {"pooling_backward", grad_input, grad_out, {.is_backward = true}};
    CAIRN_TRY(describe_pooling(&self, pooling));
    return launch(stream, &self, pooling->indices);
}

static cairn_status describe_interpolation(resampling *self, const cairn_interpolation *given) {
    static const cairn_filter filters[] = {[CAIRN_NEAREST] = CAIRN_FILTER_NEAREST,
                                           [CAIRN_NEAREST_EXACT] = CAIRN_FILTER_NEAREST_EXACT,
                                           [CAIRN_LINEAR] = CAIRN_FILTER_LINEAR,
                                           [CAIRN_CUBIC] = CAIRN_FILTER_CUBIC};
    const char *name = self->name;
    CAIRN_REQUIRE(given, "%s: the description is NULL", name);
    CAIRN_REQUIRE((unsigned)given->mode < CAIRN_LENGTH(filters),
                  "%s: %d is not a mode of interpolation", name, (int)given->mode);
    CAIRN_REQUIRE(!given->align_corners || cairn_filter_blends(filters[given->mode]),
                  "%s: only the linear and cubic modes can align corners", name);
    CAIRN_TRY(measure_images(self));
    self->attributes.filter = filters[given->mode];
    self->attributes.align_corners = given->align_corners;
    for (int i = 0; i < self->input->rank - 2; i++) {
        cairn_resampled_axis *axis = &self->attributes.axes[image_axis(self, i)];
        double scale = given->scales[i];
        CAIRN_REQUIRE(scale == 0 || (scale >= 1.0 / CAIRN_MAX_PIXELS && isfinite(scale)),
                      "%s: a scale should be 0, or finite and above 2^-31, not %g", name, scale);
        if (given->align_corners)
            axis->step =
                axis->outputs > 1 ? (float)(axis->inputs - 1) / (float)(axis->outputs - 1) : 0;
        else
            axis->step =
                scale > 0 ? (float)(1 / scale) : (float)axis->inputs / (float)axis->outputs;
    }
    return CAIRN_OK;
}

/* Whether each input is just repeated. A scale, or a step that rounds badly, may move an edge. */
static bool repeats_pixels(const cairn_resample_attributes *attributes) {
    bool repeats = !cairn_filter_blends(attributes->filter);
    for (int axis = 0; repeats && axis < CAIRN_SPATIAL_AXES; axis++) {
        const cairn_resampled_axis *own = &attributes->axes[axis];
        int64_t factor = own->outputs / own->inputs;
        repeats = own->outputs % own->inputs == 0;
        for (int64_t i = 0; repeats && i < own->inputs; i++)
            repeats = cairn_inputs_of(attributes, axis, i * factor, NULL).begin == i &&
                      cairn_inputs_of(attributes, axis, (i + 1) * factor - 1, NULL).begin == i;
    }
    return repeats;
}

static cairn_status repeat_pixels(cairn_stream *stream, cairn_tensor out, cairn_tensor input) {
    for (int axis = input.rank - 1; axis >= 2; axis--) {
        int64_t factor = out.shape[axis] / input.shape[axis];
        input = cairn_view_unsqueezed(&input, axis + 1);
        out = cairn_view_unsqueezed(&out, axis + 1);
        out.shape[axis + 1] = factor;
        out.strides[axis + 1] = out.strides[axis];
        out.shape[axis] = input.shape[axis];
        out.strides[axis] *= out.shape[axis] > 1 ? factor : 1;
    }
    return cairn_copy(stream, &out, &input);
}

cairn_status cairn_interpolate(cairn_stream *stream, const cairn_tensor *out,
                               const cairn_tensor *input,
                               const cairn_interpolation *interpolation) {
    resampling self = {.name = "interpolate", .input = input, .output = out};
    CAIRN_TRY(describe_interpolation(&self, interpolation));
    /* By itself a copy is the slower way, but a graph can fuse it, and it takes any dtype. */
    bool prefers_copy =
        cairn_dtype_type(input->dtype) != CAIRN_F32 || cairn_stream_is_capturing(stream);
    if (prefers_copy && cairn_view_count(out) > 0 && repeats_pixels(&self.attributes))
        return repeat_pixels(stream, *out, *input);
    return launch(stream, &self, NULL);
}

cairn_status cairn_interpolate_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                        const cairn_tensor *grad_out,
                                        const cairn_interpolation *interpolation) {
    resampling self = {"interpolate_backward", grad_input, grad_out, {.is_backward = true}};
    CAIRN_TRY(describe_interpolation(&self, interpolation));
    return launch(stream, &self, NULL);
}
