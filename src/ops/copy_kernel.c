#include "ops/copy_kernel.h"

#include <string.h>

#include "cairn/graph.h"
#include "ops/recipe.h"
#include "stream/startup.h"
#include "stream/stream.h"

/* The caller's memory up to this size is copied aside, so that the call need not wait for the
 * stream. A full ring of such copies holds 4 MiB. */
enum { STAGED_BYTES = 1024 };

enum { OUT, INPUT };

static void write_copy(cairn_writer *w) {
    put(w, OUT, raw(w, INPUT));
}

cairn_status cairn_copy_value(cairn_stream *stream, const char *name, const cairn_tensor *out,
                              cairn_value input, cairn_launcher launch) {
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_copy, 0, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_value(&kernel, input);
    CAIRN_TRY(cairn_kernel_finish(&kernel));
    return launch(stream, &kernel.op, NULL);
}

/* The caller's memory is not staged if it is pinned: it may have writes queued, which must come
 * first. */
static bool is_worth_staging(cairn_stream *stream, const cairn_tensor *out,
                             const cairn_tensor *input) {
    if (!input->buffer || input->buffer->home != CAIRN_HOME_CALLER)
        return false;
    cairn_extent extent = cairn_view_extent(input);
    return extent.end > extent.begin && extent.end - extent.begin <= STAGED_BYTES &&
           out->buffer->home == CAIRN_HOME_DEVICE && cairn_runtime_queue_mode() > 0 &&
           !cairn_stream_is_capturing(stream) && !cairn_is_pinned(input->buffer->data);
}

static cairn_status copy_staged(cairn_stream *stream, const cairn_tensor *out,
                                const cairn_tensor *input, cairn_launcher launch) {
    cairn_extent extent = cairn_view_extent(input);
    cairn_tensor staged = *input;
    staged.offset -= extent.begin / cairn_dtype_bytes(input->dtype);
    CAIRN_TRY(cairn_buffer_allocate_pinned((size_t)(extent.end - extent.begin), &staged.buffer));
    memcpy(staged.buffer->data, input->buffer->data + extent.begin, staged.buffer->size);
    cairn_status status =
        cairn_copy_value(stream, "copy", out, cairn_tensor_value(&staged), launch);
    cairn_buffer_free(staged.buffer);
    if (cairn_is_sanitizing() && status == CAIRN_OK) /* a card does wait */
        cairn_order_host_after_strand(&stream->strand);
    return status;
}

/* Between equal dtypes, integers of the same size carry every bit, a NaN's too. Where the rows
 * allow it, several small elements go as one, which needs no widening. Under capture they stay
 * apart, as the compiler may give the rows other strides. */
static void copy_as_bits(cairn_stream *stream, cairn_tensor *out, cairn_tensor *input) {
    int64_t bytes = cairn_dtype_bytes(out->dtype);
    if (out->dtype != input->dtype || bytes >= 4)
        return;
    out->dtype = input->dtype = bytes == 2 ? CAIRN_INT16 : CAIRN_UINT8;
    if (cairn_stream_is_capturing(stream))
        return;
    int64_t group = 4 / bytes;
    cairn_tensor *sides[] = {out, input};
    for (int side = 0; side < 2; side++) {
        const cairn_tensor *view = sides[side];
        int last = view->rank - 1;
        if (last < 0 || view->strides[last] != 1 || view->shape[last] % group != 0 ||
            view->shape[last] != out->shape[out->rank - 1] || view->offset % group != 0 ||
            (uintptr_t)view->buffer->data % 4 != 0)
            return;
        for (int axis = 0; axis < last; axis++)
            if (view->strides[axis] % group != 0)
                return;
    }
    for (int side = 0; side < 2; side++) {
        cairn_tensor *view = sides[side];
        view->dtype = CAIRN_INT32;
        view->offset /= group;
        view->shape[view->rank - 1] /= group;
        for (int axis = 0; axis < view->rank - 1; axis++)
            view->strides[axis] /= group;
    }
}

cairn_status cairn_copy_elements(cairn_stream *stream, const cairn_tensor *out,
                                 const cairn_tensor *input, cairn_launcher launch) {
    if (cairn_view_count(out) == 0)
        return cairn_stream_check(stream);
    cairn_tensor to = *out;
    cairn_tensor from = *input;
    copy_as_bits(stream, &to, &from);
    if (is_worth_staging(stream, &to, &from))
        return copy_staged(stream, &to, &from, launch);
    return cairn_copy_value(stream, "copy", &to, cairn_tensor_value(&from), launch);
}
