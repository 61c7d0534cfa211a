/* Allocating on a stream. Under capture the memory comes from the graph's pool instead. */
#include "graph/recorder.h"
#include "graph/sanitizing.h"
#include "runtime/user_pools.h"

static inline cairn_status allocate(cairn_stream *stream, size_t size, cairn_buffer **out) {
    const cairn_capture *capture = cairn_recording_lock(stream);
    if (!capture) {
        cairn_pool *pool = NULL;
        CAIRN_TRY(cairn_selected_pool(stream, &pool));
        return cairn_pool_allocate(pool, size, out);
    }
    /* Waiting here would keep the captures' lock from every other thread. */
    cairn_status status = cairn_pool_allocate_at_once(capture->recorder->pool, size, out);
    if (status == CAIRN_OK)
        atomic_store(&(*out)->made_in, capture->number);
    return cairn_captures_unlock(status);
}

cairn_status cairn_buffer_allocate(cairn_stream *stream, size_t size, cairn_buffer **out) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(allocate(stream, size, out));
    if (cairn_is_sanitizing())
        cairn_sanitize_allocation(*out, cairn_strand_of(stream));
    return CAIRN_OK;
}

cairn_status cairn_buffer_record_stream(cairn_buffer *buffer, cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(buffer);
    if (cairn_is_sanitizing())
        cairn_sanitize_record_stream(buffer, cairn_strand_of(stream));
    return cairn_buffer_note_use(buffer, stream->pool, cairn_queue_timeline(stream->queue));
}
