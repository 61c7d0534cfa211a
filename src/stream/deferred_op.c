#include "stream/deferred_op.h"

#include <stdlib.h>
#include <string.h>

#include "ir/taint.h"
#include "stream/op_task.h"

typedef struct deferred_op {
    cairn_deferred work;
    cairn_stream *stream;
    cairn_op op;
    cairn_operand operands[]; /* and after them, any scalars */
} deferred_op;

static cairn_status queue_now(deferred_op *self) {
    cairn_clear_stamps(self->operands, self->op.operand_count);
    CAIRN_TRY(cairn_stream_catch_up(self->stream));
    return cairn_queue_op(self->stream, &self->op, CAIRN_BACKLOG_MODE);
}

static bool advance(cairn_deferred *work) {
    deferred_op *self = (deferred_op *)work;
    const cairn_status status = queue_now(self);
    cairn_keep_any_error(&self->stream->client.errors, status);
    /* Its call has long returned, so its outputs count as spoiled, after all earlier writes. */
    if (status != CAIRN_OK && cairn_queue_drain_locked(self->stream->queue) == CAIRN_OK)
        cairn_apply_failure(&self->op, status);
    for (int i = 0; i < self->op.operand_count; i++)
        if (self->operands[i].tensor.buffer)
            cairn_buffer_let_go(self->operands[i].tensor.buffer);
    return true;
}

cairn_status cairn_defer_op(cairn_stream *stream, const cairn_op *op) {
    const size_t scalar_bytes = cairn_op_scalar_bytes(op);
    deferred_op *self =
        malloc(sizeof *self + (size_t)op->operand_count * sizeof(cairn_operand) + scalar_bytes);
    if (!self)
        return CAIRN_NO_HEAP("an op on a held stream");
    self->work.advance = advance;
    self->stream = stream;
    self->op = *op;
    self->op.operands = self->operands;
    if (scalar_bytes > 0)
        self->op.dispatch.scalars =
            memcpy(self->operands + op->operand_count, op->dispatch.scalars, scalar_bytes);
    for (int i = 0; i < op->operand_count; i++) {
        self->operands[i] = op->operands[i];
        if (op->operands[i].tensor.buffer)
            cairn_buffer_keep(op->operands[i].tensor.buffer);
    }
    cairn_backlog_add(&stream->backlog, &self->work);
    return CAIRN_OK;
}

typedef struct deferred_stamp {
    cairn_deferred work;
    cairn_stream *stream;
    cairn_stamp *stamp;
} deferred_stamp;

static bool advance_stamp(cairn_deferred *work) {
    const deferred_stamp *self = (deferred_stamp *)work;
    cairn_stream *stream = self->stream;
    cairn_status status = cairn_stream_catch_up(stream);
    if (status == CAIRN_OK)
        status = cairn_queue_stamp(stream->queue, &stream->client, self->stamp, CAIRN_BACKLOG_MODE);
    cairn_keep_any_error(&stream->client.errors, status);
    cairn_stamp_drop(self->stamp);
    return true;
}

cairn_status cairn_defer_stamp(cairn_stream *stream, cairn_stamp *stamp) {
    deferred_stamp *self = malloc(sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("an event's time");
    *self = (deferred_stamp){{advance_stamp, NULL}, stream, stamp};
    atomic_fetch_add(&stamp->holds, 1);
    cairn_backlog_add(&stream->backlog, &self->work);
    return CAIRN_OK;
}
