/* Moving a tensor's elements to and from the host. */
#include "cairn/elementwise.h"
#include "ops/checks.h"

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
