/* Pixel and channel shuffles: copies between views whose axes are split. */
#include <inttypes.h>

#include "cairn/image.h"
#include "ops/checks.h"

/* Takes the axis as [rest, inner]. */
static void split(cairn_tensor *view, int axis, int64_t inner) {
    *view = cairn_view_unsqueezed(view, axis + 1);
    view->shape[axis] /= inner;
    view->shape[axis + 1] = inner;
    view->strides[axis + 1] = view->strides[axis];
    view->strides[axis] *= view->shape[axis] > 1 ? inner : 0;
}

static cairn_status check_rank(const char *name, const cairn_tensor *input, int least, int added) {
    CAIRN_REQUIRE(input->rank >= least && input->rank <= CAIRN_MAX_RANK - added,
                  "%s: the input should have %d to %d axes, not %d", name, least,
                  CAIRN_MAX_RANK - added, input->rank);
    return CAIRN_OK;
}

cairn_status cairn_pixel_shuffle(cairn_stream *stream, const cairn_tensor *out,
                                 const cairn_tensor *input, int64_t factor, bool is_inverse) {
    const char *name = "pixel_shuffle";
    CAIRN_CHECK_TENSORS(name, out, input);
    CAIRN_TRY(check_rank(name, input, 3, 2));
    cairn_tensor deep = is_inverse ? *out : *input;
    cairn_tensor wide = is_inverse ? *input : *out;
    int channels = input->rank - 3;
    bool fits = factor > 0 && factor <= INT32_MAX && deep.rank == wide.rank;
    for (int axis = 0; fits && axis < input->rank; axis++) {
        int64_t ratio = axis < channels ? 1 : axis == channels ? factor * factor : factor;
        int64_t larger = (axis == channels ? deep : wide).shape[axis];
        fits =
            larger % ratio == 0 && larger / ratio == (axis == channels ? wide : deep).shape[axis];
    }
    CAIRN_REQUIRE(fits, "%s: a factor of %" PRId64 " does not take the shape %s to %s", name,
                  factor, CAIRN_SHAPE_OF(input), CAIRN_SHAPE_OF(out));
    if (cairn_view_count(out) == 0)
        return cairn_copy(stream, out, out);
    /* From [C, H, r, W, r] and [C, r, r, H, W] to the second order. */
    split(&wide, channels + 2, factor);
    split(&wide, channels + 1, factor);
    split(&deep, channels, factor);
    split(&deep, channels, factor);
    CAIRN_TRY(cairn_tensor_transpose(&wide, channels + 1, channels + 2, &wide));
    CAIRN_TRY(cairn_tensor_transpose(&wide, channels + 2, channels + 4, &wide));
    CAIRN_TRY(cairn_tensor_transpose(&wide, channels + 3, channels + 4, &wide));
    return is_inverse ? cairn_copy(stream, &deep, &wide) : cairn_copy(stream, &wide, &deep);
}

cairn_status cairn_channel_shuffle(cairn_stream *stream, const cairn_tensor *out,
                                   const cairn_tensor *input, int64_t groups) {
    const char *name = "channel_shuffle";
    CAIRN_CHECK_TENSORS(name, out, input);
    CAIRN_TRY(check_rank(name, input, 2, 1));
    CAIRN_TRY(cairn_check_shaped(name, out, input->rank, input->shape));
    CAIRN_REQUIRE(groups > 0 && input->shape[1] % groups == 0,
                  "%s: %" PRId64 " channels do not make %" PRId64 " equal groups", name,
                  input->shape[1], groups);
    cairn_tensor to = *out;
    cairn_tensor from = *input;
    if (cairn_view_count(out) > 0) {
        split(&to, 1, groups);
        split(&from, 1, input->shape[1] / groups);
        CAIRN_TRY(cairn_tensor_transpose(&from, 1, 2, &from));
    }
    return cairn_copy(stream, &to, &from);
}
