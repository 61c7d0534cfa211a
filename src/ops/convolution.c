/* The public convolution calls: their checks, and which product gives each result. */
#include "cairn/convolution.h"

#include <inttypes.h>

#include "cairn/reduce.h"
#include "ir/footprint.h"
#include "ops/checks.h"
#include "ops/convolution_ops.h"
#include "ops/kernel.h"

static const char name[] = "convolution";

typedef cairn_status (*product)(cairn_stream *stream, const cairn_convolution_parts *parts);

static bool is_small(int64_t value, int64_t least) {
    return value >= least && value <= INT32_MAX;
}

static cairn_status check_axis(const cairn_convolution *how, int axis, int64_t wide, int64_t narrow,
                               int64_t taps) {
    const int64_t stride = how->stride[axis];
    const int64_t dilation = how->dilation[axis];
    CAIRN_REQUIRE(is_small(stride, 1) && is_small(dilation, 1) && is_small(how->padding[axis], 0) &&
                      is_small(taps, 1),
                  "%s: spatial axis %d cannot have %" PRId64 " taps, stride %" PRId64
                  ", dilation %" PRId64 " and padding %" PRId64,
                  name, axis, taps, stride, dilation, how->padding[axis]);
    /* What is left of the padded wide axis, past the last window. */
    int64_t rest = wide + 2 * how->padding[axis] - (taps - 1) * dilation - 1;
    bool fits = narrow > 0 && rest >= 0 && narrow - 1 <= rest / stride;
    CAIRN_REQUIRE(fits && rest - (narrow - 1) * stride <
                              (how->transposed ? cairn_max(stride, dilation) : stride),
                  "%s: along spatial axis %d, %" PRId64 " inputs do not give %" PRId64 " outputs",
                  name, axis, how->transposed ? narrow : wide, how->transposed ? wide : narrow);
    return CAIRN_OK;
}

/* Checks the three tensors against each other, and gives them as images. */
static cairn_status describe(const cairn_tensor *out, const cairn_tensor *input,
                             const cairn_tensor *weight, const cairn_convolution *how,
                             cairn_convolution_parts *parts) {
    CAIRN_REQUIRE(how, "%s: the description is NULL", name);
    CAIRN_CHECK_TENSORS(name, out, input, weight);
    CAIRN_TRY(cairn_check_factor(name, input->dtype));
    CAIRN_REQUIRE(out->dtype == input->dtype && weight->dtype == input->dtype,
                  "%s: the tensors should have one dtype", name);
    const cairn_tensor *wide = how->transposed ? out : input;
    const cairn_tensor *narrow = how->transposed ? input : out;
    const int axes = input->rank - 2;
    CAIRN_REQUIRE(
        axes >= 1 && axes <= CAIRN_SPATIAL_AXES && out->rank == input->rank &&
            weight->rank == input->rank && out->shape[0] == input->shape[0] && how->groups > 0 &&
            narrow->shape[1] == weight->shape[0] && narrow->shape[1] % how->groups == 0 &&
            wide->shape[1] % how->groups == 0 && wide->shape[1] / how->groups == weight->shape[1],
        "%s: an input of shape %s and a weight of shape %s, in %" PRId64 " groups, do not give %s",
        name, CAIRN_SHAPE_OF(input), CAIRN_SHAPE_OF(weight), how->groups, CAIRN_SHAPE_OF(out));
    *parts = (cairn_convolution_parts){.wide = cairn_as_image(wide),
                                       .narrow = cairn_as_image(narrow),
                                       .weight = cairn_as_image(weight),
                                       .windows = {{1, 1, 1, 0}, {1, 1, 1, 0}}};
    for (int axis = 0; axis < axes; axis++) {
        int64_t taps = weight->shape[2 + axis];
        CAIRN_TRY(check_axis(how, axis, wide->shape[2 + axis], narrow->shape[2 + axis], taps));
        parts->windows[CAIRN_SPATIAL_AXES - axes + axis] =
            (cairn_window){taps, how->stride[axis], how->dilation[axis], how->padding[axis]};
    }
    int64_t count = cairn_view_count(weight);
    if (count > 0 && count / cairn_min(narrow->shape[1], wide->shape[1]) > CAIRN_MAX_CONVOLUTION_K)
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "%s: a weight of shape %s sums over 2^24 products",
                          name, CAIRN_SHAPE_OF(weight));
    return CAIRN_OK;
}

/* A call may have several launches, so it checks all of its outputs before the first. */
static cairn_status check_outputs(const cairn_tensor *const *tensors, int outputs, int count) {
    for (int i = 0; i < outputs; i++) {
        CAIRN_TRY(cairn_check_writable(name, tensors[i]));
        for (int other = i + 1; tensors[i] && other < count; other++)
            CAIRN_REQUIRE(!tensors[other] || !cairn_views_may_meet(tensors[i], tensors[other]),
                          "%s: an output overlaps another tensor", name);
    }
    return CAIRN_OK;
}

static cairn_status check_like(const cairn_tensor *view, cairn_dtype dtype, int rank,
                               const int64_t *shape) {
    CAIRN_CHECK_OPTIONAL(name, view);
    CAIRN_REQUIRE(!view || view->dtype == dtype, "%s: the tensors should have one dtype", name);
    return cairn_check_shaped(name, view, rank, shape);
}

/* `result` is the one of the parts that the product writes. A sum of nothing is 0. */
static cairn_status multiply(cairn_stream *stream, product function,
                             const cairn_convolution_parts *parts, const cairn_tensor *result) {
    if (cairn_view_count(&parts->wide) > 0 && cairn_view_count(&parts->narrow) > 0)
        return function(stream, parts);
    return cairn_fill_with_bias(stream, result, parts->bias);
}

/* Writes `image`, which is the wide side or the narrow one, from the other. */
static cairn_status write_side(cairn_stream *stream, cairn_convolution_parts parts,
                               const cairn_tensor *image, bool is_wide) {
    cairn_tensor *side = is_wide ? &parts.wide : &parts.narrow;
    *side = cairn_as_image(image);
    return multiply(stream, is_wide ? cairn_convolve_to_wide : cairn_convolve_to_narrow, &parts,
                    side);
}

cairn_status cairn_convolution_forward(cairn_stream *stream, const cairn_tensor *out,
                                       const cairn_tensor *input, const cairn_tensor *weight,
                                       const cairn_tensor *bias,
                                       const cairn_convolution *convolution) {
    cairn_convolution_parts parts;
    CAIRN_TRY(describe(out, input, weight, convolution, &parts));
    CAIRN_TRY(check_like(bias, out->dtype, 1, &out->shape[1]));
    CAIRN_TRY(check_outputs((const cairn_tensor *[]){out, input, weight, bias}, 1, 4));
    parts.bias = bias;
    parts.allows_winograd = convolution->allows_winograd && cairn_strides_may_matter();
    return write_side(stream, parts, out, convolution->transposed);
}

cairn_status cairn_convolution_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                        const cairn_tensor *grad_weight,
                                        const cairn_tensor *grad_bias, const cairn_tensor *grad_out,
                                        const cairn_tensor *input, const cairn_tensor *weight,
                                        const cairn_convolution *convolution) {
    cairn_convolution_parts parts;
    CAIRN_TRY(describe(grad_out, input, weight, convolution, &parts));
    CAIRN_TRY(check_like(grad_input, input->dtype, input->rank, input->shape));
    CAIRN_TRY(check_like(grad_weight, input->dtype, weight->rank, weight->shape));
    CAIRN_TRY(check_like(grad_bias, input->dtype, 1, &grad_out->shape[1]));
    CAIRN_TRY(check_outputs(
        (const cairn_tensor *[]){grad_input, grad_weight, grad_bias, grad_out, input, weight}, 3,
        6));
    if (grad_input)
        CAIRN_TRY(write_side(stream, parts, grad_input, !convolution->transposed));
    if (grad_weight) {
        parts.weight = cairn_as_image(grad_weight);
        CAIRN_TRY(multiply(stream, cairn_convolve_to_weight, &parts, &parts.weight));
    }
    if (!grad_bias)
        return CAIRN_OK;
    cairn_tensor sums = cairn_view_unsqueezed(grad_bias, 0);
    while (sums.rank < grad_out->rank)
        sums = cairn_view_unsqueezed(&sums, sums.rank);
    return cairn_reduce(stream, CAIRN_SUM, &sums, grad_out);
}
