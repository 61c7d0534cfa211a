#include "runtime/from_origin.h"

#include "cairn/placement.h"
#include "graph/recorder.h"
#include "graph/sanitizing.h"
#include "ir/footprint.h"
#include "ir/validity.h"
#include "memory/origins/user_file.h"
#include "memory/pager/pager.h"

/* With no budget, larger reads keep a disk busier. */
#define UNBUDGETED_PIECE (16 * CAIRN_HUGE_PAGE)

static const char name[] = "a read from a file";

cairn_status cairn_await_overwrite(cairn_stream *stream, cairn_buffer *buffer) {
    CAIRN_TRY(cairn_note_unrecorded_use(buffer));
    CAIRN_TRY(cairn_stream_catch_up(stream));
    CAIRN_TRY(cairn_queue_drain(stream->queue));
    return cairn_take_error(&stream->client.errors);
}

cairn_status cairn_overwrite_with_runs(const cairn_tensor *out, const cairn_run_list *runs) {
    cairn_status status = cairn_back_with_runs(out->buffer, runs);
    if (status == CAIRN_UNSUPPORTED)
        return status;
    cairn_buffer_clear_stamp(out->buffer);
    if (status == CAIRN_OK)
        cairn_mark_written(&(cairn_operand){*out, CAIRN_WRITE}, 1);
    else
        cairn_mark_invalid(out, cairn_last_error());
    return status;
}

static cairn_status read_piece(cairn_stream *stream, cairn_buffer *buffer, cairn_run run) {
    const cairn_operand piece = {{buffer, run.at, CAIRN_UINT8, 1, {run.size}, {1}}, CAIRN_WRITE};
    CAIRN_TRY(cairn_host_begin(stream, &piece, 1));
    cairn_status status = run.origin->read(run.origin, run.offset, run.size, buffer->data + run.at);
    cairn_host_end(name, &piece, 1, CAIRN_HOST_ACCESSED);
    return status;
}

static cairn_status read_now(cairn_stream *stream, cairn_buffer *buffer, cairn_run run) {
    const int64_t unit = (int64_t)(cairn_pager_has_budget() ? CAIRN_HUGE_PAGE : UNBUDGETED_PIECE);
    for (int64_t size = 0; run.size > 0; run.at += size, run.offset += size, run.size -= size) {
        size = cairn_min(run.size,
                         unit - (int64_t)((uintptr_t)(buffer->data + run.at) % (size_t)unit));
        CAIRN_TRY(read_piece(stream, buffer, (cairn_run){run.at, size, run.origin, run.offset}));
    }
    return cairn_user_file_check(run.origin->file);
}

cairn_status cairn_fill_from_origin(cairn_stream *stream, const cairn_tensor *out,
                                    cairn_origin *origin, int64_t offset) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(cairn_check_view(name, out));
    CAIRN_TRY(cairn_refuse_under_capture(stream, "read a tensor from a file"));
    if (cairn_view_count(out) == 0)
        return CAIRN_OK;
    const cairn_footprint print = cairn_footprint_of(out);
    CAIRN_REQUIRE(out->buffer->home == CAIRN_HOME_DEVICE && print.rank == 0,
                  "%s: needs a contiguous tensor of device memory", name);
    cairn_run run = {print.extent.begin, print.run, origin, offset};
    if (cairn_is_sanitizing()) {
        const cairn_operand written = {*out, CAIRN_WRITE};
        CAIRN_TRY(cairn_sanitize_on(stream, &(cairn_submission){name, &written, 1, NULL}));
        cairn_order_host_after_strand(&stream->strand);
    }
    CAIRN_TRY(cairn_await_overwrite(stream, out->buffer));
    cairn_backings_lock();
    cairn_status status = cairn_pager_has_budget()
                              ? cairn_overwrite_with_runs(out, &(cairn_run_list){&run, 1, 1})
                              : CAIRN_UNSUPPORTED;
    cairn_backings_unlock();
    if (status != CAIRN_UNSUPPORTED)
        return status;
    status = read_now(stream, out->buffer, run);
    if (status != CAIRN_OK)
        cairn_mark_invalid(out, cairn_last_error());
    return status;
}

static cairn_status make_buffer(cairn_stream *stream, cairn_origin *file, int64_t offset,
                                int64_t size, cairn_buffer **out) {
    cairn_tensor bytes = {NULL, 0, CAIRN_UINT8, 1, {size}, {1}};
    CAIRN_TRY(cairn_user_file_check_range(file, offset, size));
    CAIRN_TRY(cairn_buffer_allocate(stream, (size_t)size, &bytes.buffer));
    cairn_status status = cairn_fill_from_origin(stream, &bytes, file, offset);
    if (status == CAIRN_OK)
        *out = bytes.buffer;
    else
        cairn_buffer_free(bytes.buffer);
    return status;
}

cairn_status cairn_buffer_from_file(cairn_stream *stream, const char *path, uint64_t offset,
                                    size_t size, cairn_buffer **out) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(path);
    CAIRN_REQUIRE_POINTER(out);
    cairn_origin *file = NULL;
    CAIRN_TRY(cairn_user_file_open(path, &file));
    cairn_status status = make_buffer(stream, file, (int64_t)offset, (int64_t)size, out);
    cairn_origin_drop(file);
    return status;
}
