#include "runtime/submit.h"

#include "graph/recorder.h"
#include "graph/sanitizing.h"
#include "stream/deferred_op.h"
#include "stream/generator.h"
#include "stream/op_task.h"
#include "stream/startup.h"

static bool uses_callers_memory(const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_buffer *buffer = op->operands[i].tensor.buffer;
        if (buffer && buffer->home == CAIRN_HOME_CALLER)
            return true;
    }
    return false;
}

static inline bool run_if_short(cairn_stream *stream, const cairn_op *op) {
    int64_t points = cairn_op_is(op, CAIRN_HAS_PROGRAM) ? cairn_op_short_points(op) : 0;
    return points > 0 && !cairn_stream_is_capturing(stream) &&
           cairn_try_running_short(stream, op, points);
}

cairn_status cairn_stream_submit(cairn_stream *stream, cairn_op *op, cairn_generator *generator) {
    if (cairn_is_sanitizing()) {
        CAIRN_TRY(cairn_sanitize_op(stream, op));
        if (run_if_short(stream, op))
            return CAIRN_OK;
    }
    cairn_clear_stamps(op->operands, op->operand_count);
    cairn_capture *capture = cairn_recording_lock(stream);
    if (capture)
        return cairn_captures_unlock(cairn_recording_add(capture, stream, op, generator));
    CAIRN_TRY(cairn_take_error(&stream->client.errors));
    const bool is_held = cairn_backlog_holds(&stream->backlog) && !uses_callers_memory(op);
    CAIRN_TRY(is_held ? CAIRN_OK : cairn_stream_catch_up(stream));
    int mode = cairn_runtime_queue_mode();
    for (int i = 0; i < op->operand_count; i++) {
        cairn_buffer *buffer = op->operands[i].tensor.buffer;
        if (!buffer)
            continue;
        if (buffer->home == CAIRN_HOME_CALLER)
            mode = 0;
        if (buffer->home == CAIRN_HOME_PINNED)
            CAIRN_TRY(cairn_buffer_record_stream(buffer, stream));
        CAIRN_TRY(cairn_note_unrecorded_use(buffer));
    }
    if (mode == 0 && !is_held)
        CAIRN_TRY(cairn_queue_drain(stream->queue));
    int draws = cairn_op_draw_count(op);
    CAIRN_REQUIRE(generator || draws == 0, "the generator is NULL");
    if (draws > 0)
        op->random = cairn_generator_advance(generator, (uint64_t)draws * CAIRN_OFFSET_PER_DRAW);
    return is_held ? cairn_defer_op(stream, op) : cairn_queue_op(stream, op, mode);
}

bool cairn_run_if_short(cairn_stream *stream, const cairn_op *op) {
    return !cairn_is_sanitizing() && run_if_short(stream, op);
}
