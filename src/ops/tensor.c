/* Making tensors and views, and moving their elements to and from the host. */
#include <inttypes.h>

#include "ops/launch.h"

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

static cairn_status wrap_like(const char *name, const cairn_tensor *tensor, void *data, size_t size,
                              cairn_tensor *host) {
    CAIRN_TRY(cairn_check_view(name, tensor));
    *host = cairn_view_dense(tensor->dtype, tensor->rank, tensor->shape);
    size_t own = (size_t)(cairn_view_count(host) * cairn_dtype_bytes(host->dtype));
    CAIRN_REQUIRE(size == own, "%s: the tensor has %zu bytes, not %zu", name, own, size);
    return cairn_buffer_wrap(data, size, &host->buffer);
}

cairn_status cairn_tensor_write(cairn_stream *stream, const cairn_tensor *tensor, const void *data,
                                size_t size) {
    cairn_tensor host;
    CAIRN_TRY(wrap_like(__func__, tensor, (void *)data, size, &host));
    cairn_status status = cairn_copy(stream, tensor, &host);
    cairn_buffer_free(host.buffer);
    return status;
}

cairn_status cairn_tensor_read(cairn_stream *stream, const cairn_tensor *tensor, void *data,
                               size_t size) {
    cairn_tensor host;
    CAIRN_TRY(wrap_like(__func__, tensor, data, size, &host));
    cairn_status status = cairn_copy(stream, &host, tensor);
    cairn_buffer_free(host.buffer);
    return status;
}
