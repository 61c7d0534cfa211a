/* Making tensors and views. */
#include <inttypes.h>

#include "ops/checks.h"

cairn_status cairn_tensor_allocate(cairn_stream *stream, cairn_dtype dtype, int rank,
                                   const int64_t *shape, cairn_tensor *out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_REQUIRE(shape || rank == 0, "%s: shape is NULL", __func__);
    CAIRN_REQUIRE(cairn_dtype_is_known(dtype), "%s: %d is not a dtype", __func__, (int)dtype);
    CAIRN_TRY(cairn_check_shape(__func__, rank, shape));
    cairn_tensor tensor = cairn_view_dense(dtype, rank, shape);
    size_t size = (size_t)(cairn_view_count(&tensor) * cairn_dtype_bytes(dtype));
    CAIRN_TRY(cairn_buffer_allocate(stream, size, &tensor.buffer));
    *out = tensor;
    return CAIRN_OK;
}

cairn_status cairn_tensor_transpose(const cairn_tensor *tensor, int axis, int other_axis,
                                    cairn_tensor *out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_check_view("transpose", tensor));
    CAIRN_TRY(cairn_check_axis("transpose", tensor, axis));
    CAIRN_TRY(cairn_check_axis("transpose", tensor, other_axis));
    cairn_tensor view = *tensor;
    view.shape[axis] = tensor->shape[other_axis];
    view.shape[other_axis] = tensor->shape[axis];
    view.strides[axis] = tensor->strides[other_axis];
    view.strides[other_axis] = tensor->strides[axis];
    *out = view;
    return CAIRN_OK;
}

cairn_status cairn_tensor_slice(const cairn_tensor *tensor, int axis, int64_t start, int64_t length,
                                cairn_tensor *out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_check_view("slice", tensor));
    CAIRN_TRY(cairn_check_axis("slice", tensor, axis));
    CAIRN_REQUIRE(start >= 0 && length >= 0 && length <= tensor->shape[axis] - start,
                  "slice: %" PRId64 " elements from %" PRId64 " on do not fit axis %d of shape %s",
                  length, start, axis, CAIRN_SHAPE_OF(tensor));
    *out = *tensor;
    out->offset += start * out->strides[axis];
    out->shape[axis] = length;
    return CAIRN_OK;
}
