#include "graph/sanitizing.h"

#include <stdio.h>

#include "graph/recorder.h"
#include "ir/view.h"

cairn_strand *cairn_strand_of(cairn_stream *stream) {
    const cairn_capture *capture = cairn_recording_lock(stream);
    if (!capture)
        return &stream->strand;
    cairn_strand *strand = cairn_records_streams(capture) ? &stream->captured_strand : NULL;
    cairn_captures_unlock(CAIRN_OK);
    return strand;
}

/* A dispatch's further operands span the gaps of its views, which another stream may be using. */
static int own_operand_count(const cairn_op *op) {
    return op->opcode == CAIRN_OP_DISPATCH ? op->dispatch.routine_operands : op->operand_count;
}

cairn_status cairn_sanitize_on(cairn_stream *stream, const cairn_submission *call) {
    CAIRN_TRY(cairn_backlog_await(&stream->backlog));
    return cairn_sanitize(&stream->strand, call);
}

typedef struct deferred_check {
    cairn_deferred work;
    cairn_stream *stream;
    cairn_call_site *site;
    char name[CAIRN_USE_NAME_SIZE];
    int count;
    cairn_operand operands[];
} deferred_check;

static bool advance(cairn_deferred *work) {
    deferred_check *self = (deferred_check *)work;
    const cairn_submission call = {self->name, self->operands, self->count, NULL};
    if (cairn_is_sanitizing())
        cairn_keep_any_error(&self->stream->client.errors,
                             cairn_sanitize_deferred(&self->stream->strand, &call, self->site));
    cairn_call_site_drop(self->site);
    for (int i = 0; i < self->count; i++)
        if (self->operands[i].tensor.buffer)
            cairn_buffer_let_go(self->operands[i].tensor.buffer);
    return true;
}

static cairn_status defer_check(cairn_stream *stream, const cairn_submission *call) {
    deferred_check *self = malloc(sizeof *self + (size_t)call->count * sizeof *self->operands);
    cairn_call_site *site = self ? cairn_call_site_create(&stream->strand, false) : NULL;
    if (!site) {
        free(self);
        return CAIRN_NO_HEAP("the sanitizer's record of an op");
    }
    *self = (deferred_check){{advance, NULL}, stream, site, "", call->count};
    const char *scoped = cairn_sanitizer_thread_scope()->name;
    snprintf(self->name, sizeof self->name, "%s", scoped ? scoped : call->name);
    for (int i = 0; i < call->count; i++) {
        self->operands[i] = call->operands[i];
        if (call->operands[i].tensor.buffer)
            cairn_buffer_keep(call->operands[i].tensor.buffer);
    }
    cairn_backlog_add(&stream->backlog, &self->work);
    return CAIRN_OK;
}

cairn_status cairn_sanitize_op(cairn_stream *stream, const cairn_op *op) {
    const cairn_submission call = {op->name, op->operands, own_operand_count(op), NULL};
    cairn_strand *strand = cairn_strand_of(stream);
    if (strand != &stream->strand || !cairn_backlog_holds(&stream->backlog))
        return cairn_sanitize(strand, &call);
    return cairn_blocks_host(&call) ? cairn_sanitize_on(stream, &call) : defer_check(stream, &call);
}

/* The operand has no buffer if the replay's own memory stands behind it. */
static cairn_operand bind_operand(const cairn_capture *capture, const cairn_traced_operand *traced,
                                  const cairn_binding *bindings) {
    cairn_operand operand = traced->operand;
    if (traced->slot == CAIRN_NO_SLOT)
        return operand;
    const cairn_slot *slot = &capture->trace.slots[traced->slot];
    cairn_tensor *view = &operand.tensor;
    if (slot->kind == CAIRN_SLOT_EXTERNAL)
        view->buffer = capture->buffers.items[traced->slot];
    if (slot->kind != CAIRN_SLOT_PARAMETER)
        return operand;
    const cairn_binding *binding = &bindings[slot->parameter];
    const cairn_extent extent = cairn_view_extent(view);
    /* The bindings need not fit an op that the compiler has dropped. */
    if (binding->shift >= -extent.begin &&
        binding->shift <= (int64_t)binding->buffer->size - extent.end) {
        view->buffer = binding->buffer;
        view->offset += binding->shift / cairn_dtype_bytes(view->dtype);
    }
    return operand;
}

cairn_status cairn_sanitize_replay(cairn_stream *stream, const cairn_capture *capture,
                                   const cairn_binding *bindings, const cairn_call_site *site) {
    const cairn_trace *trace = &capture->trace;
    cairn_operand *operands = calloc((size_t)trace->operand_count + 1, sizeof *operands);
    const char **names = calloc((size_t)trace->operand_count + 1, sizeof *names);
    cairn_submission call = {"replay", operands, 0, names};
    for (int i = 0; operands && names && i < trace->op_count; i++) {
        const cairn_op *op = &trace->ops[i].op;
        for (int k = 0; k < own_operand_count(op); k++) {
            names[call.count] = op->name;
            operands[call.count++] =
                bind_operand(capture, &cairn_operands_of(trace, i)[k], bindings);
        }
    }
    cairn_status status = !operands || !names ? CAIRN_NO_HEAP("the sanitizer's record of a replay")
                          : site ? cairn_sanitize_deferred(&stream->strand, &call, site)
                                 : cairn_sanitize_on(stream, &call);
    free(operands);
    free(names);
    return status;
}

cairn_status cairn_sanitizer_check(cairn_stream *stream, const cairn_operand *operands, int count) {
    if (!cairn_is_sanitizing() || cairn_stream_is_capturing(stream))
        return CAIRN_OK;
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(cairn_check_operands(__func__, operands, count));
    return cairn_sanitize_on(stream,
                             &(cairn_submission){"the host's access", operands, count, NULL});
}

cairn_status cairn_sanitizer_check_collective(cairn_strand *strand, cairn_stream *stream,
                                              const cairn_operand *operands, int count,
                                              cairn_vector_clock *end) {
    if (!cairn_is_sanitizing() || !strand)
        return CAIRN_OK;
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(cairn_check_operands(__func__, operands, count));
    CAIRN_TRY(cairn_backlog_await(&stream->backlog));
    cairn_sanitizer_lock();
    strand->device = stream->device;
    cairn_sanitizer_unlock();
    cairn_order_record(end, &stream->strand);
    cairn_order_wait(strand, end);
    CAIRN_TRY(cairn_sanitize(strand, &(cairn_submission){"a collective", operands, count, NULL}));
    cairn_order_record(end, strand);
    return CAIRN_OK;
}

void cairn_sanitizer_wait(cairn_stream *stream, const cairn_vector_clock *point) {
    if (cairn_is_sanitizing() && stream)
        cairn_order_wait(cairn_strand_of(stream), point);
    else if (cairn_is_sanitizing())
        cairn_order_host_after(point);
}
