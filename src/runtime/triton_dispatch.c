/* Launching Triton's kernels. One with pointer tables loads addresses, so its operands do not say
 * what it touches. It runs inside its call, and may reach any live buffer. */
#include "cairn/private_triton.h"

#include "cpu/weights.h"
#include "graph/recorder.h"
#include "ir/validity.h"
#include "memory/pager/pager.h"
#include "memory/segments.h"
#include "runtime/dispatch.h"

static cairn_status refuse_if_placing(const cairn_op *op) {
    if (cairn_pager_is_on())
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "%s: a kernel that makes pointers from integers cannot run under a RAM "
                          "budget, or while tensors lie in other tiers; pass its tensors as "
                          "arguments",
                          op->name);
    return CAIRN_OK;
}

static int by_address(const void *first, const void *second) {
    uintptr_t a = (uintptr_t)((const cairn_byte_range *)first)->data;
    uintptr_t b = (uintptr_t)((const cairn_byte_range *)second)->data;
    return (a > b) - (a < b);
}

static bool is_wholly_invalid(cairn_buffer *buffer) {
    char cause[CAIRN_MESSAGE_SIZE];
    cairn_tensor bytes = {buffer, 0, CAIRN_UINT8, 1, {(int64_t)buffer->size}, {1}};
    return cairn_find_invalid(&bytes, cause) == CAIRN_COVERS_ALL;
}

/* The result of a failed op is left out, so that it is never silently read. */
static cairn_reachable_memory list_ranges(const cairn_list *buffers, cairn_byte_range *ranges) {
    size_t count = 0;
    for (int i = 0; i < buffers->count; i++) {
        cairn_buffer *buffer = buffers->items[i];
        cairn_weight_unpack(buffer);
        if (!is_wholly_invalid(buffer))
            ranges[count++] = (cairn_byte_range){buffer->data, buffer->size};
    }
    qsort(ranges, count, sizeof *ranges, by_address);
    return (cairn_reachable_memory){ranges, count};
}

/* The op reads the list as lent memory, so it has run when its submission returns. */
static cairn_status run_reaching(cairn_stream *stream, cairn_op op, cairn_reachable_memory memory,
                                 uint64_t *scalars) {
    cairn_operand list = {{NULL, 0, CAIRN_UINT8, 1, {sizeof memory}, {1}}, CAIRN_READ};
    for (int i = 0; i < op.dispatch.scalar_count; i++)
        scalars[i] = op.dispatch.scalars[i];
    scalars[op.dispatch.scalar_count++] = (uintptr_t)&memory;
    op.dispatch.scalars = scalars;
    CAIRN_TRY(cairn_buffer_wrap(&memory, sizeof memory, &list.tensor.buffer));
    cairn_status status = cairn_submit_dispatch(stream, &op, &list);
    cairn_buffer_free(list.tensor.buffer);
    return status;
}

static cairn_status run_on_buffers(cairn_stream *stream, const cairn_op *op,
                                   const cairn_list *buffers) {
    CAIRN_TRY(refuse_if_placing(op));
    cairn_byte_range *ranges = calloc((size_t)buffers->count + 1, sizeof *ranges);
    uint64_t *scalars = calloc((size_t)op->dispatch.scalar_count + 1, sizeof *scalars);
    cairn_status status = ranges && scalars
                              ? run_reaching(stream, *op, list_ranges(buffers, ranges), scalars)
                              : CAIRN_NO_HEAP("a list of buffers");
    free(ranges);
    free(scalars);
    return status;
}

static void note_possible_write(cairn_buffer *buffer) {
    cairn_buffer_clear_stamp(buffer);
    atomic_fetch_add_explicit(&buffer->version, 1, memory_order_relaxed);
}

static void close_buffer(void *item) {
    cairn_buffer *buffer = item;
    buffer->opened--;
    cairn_buffer_let_go(buffer);
}

static cairn_status run_with_tables(cairn_stream *stream, const cairn_op *op, bool may_write) {
    if (cairn_stream_is_capturing(stream))
        return CAIRN_REFUSE(CAIRN_REASON_UNDER_CAPTURE,
                            "Cannot launch %s during NPU graph capture: it makes pointers from "
                            "integers, so a graph cannot know which tensors it uses",
                            op->name);
    CAIRN_TRY(refuse_if_placing(op));
    CAIRN_TRY(cairn_stream_catch_up(stream));
    /* A card does not wait here, so the sanitizer must not see a synchronization. */
    CAIRN_TRY(cairn_stream_finish(stream));
    CAIRN_TRY(cairn_take_error_or_notice(&stream->client.errors));
    cairn_list buffers = {0};
    cairn_status status = cairn_memory_open_buffers(&buffers);
    if (status == CAIRN_OK)
        status = run_on_buffers(stream, op, &buffers);
    for (int i = 0; may_write && i < buffers.count; i++)
        note_possible_write(buffers.items[i]);
    cairn_list_clear(&buffers, close_buffer);
    return status;
}

cairn_status cairn_triton_dispatch(cairn_stream *stream, const cairn_triton_kernel *kernel,
                                   const int32_t grid[3], const cairn_operand *operands,
                                   int operand_count, const uint64_t *scalars, int scalar_count) {
    cairn_op op;
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(kernel);
    CAIRN_TRY(cairn_make_dispatch(&kernel->routine, grid, operands, operand_count, scalars,
                                  scalar_count, &op));
    op.dispatch.is_generated = true;
    if (kernel->has_pointer_tables && !cairn_dispatch_is_empty(&op))
        return run_with_tables(stream, &op, kernel->writes_through_tables);
    return cairn_submit_dispatch(stream, &op, NULL);
}
