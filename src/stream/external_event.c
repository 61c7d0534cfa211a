#include "stream/external_event.h"

#include <stdlib.h>

#include "base/process.h"
#include "stream/markers.h"

typedef struct deferred_action {
    cairn_deferred work;
    cairn_stream *stream;
    cairn_event_step step;
} deferred_action;

cairn_event_step cairn_event_step_hold(cairn_external_event *event, cairn_event_action action) {
    atomic_fetch_add(&event->holds, 1);
    atomic_fetch_add(&event->recorders, action == CAIRN_EVENT_RECORD);
    return (cairn_event_step){event, action};
}

/* A host call's function cannot queue work, so it leaves this to the next wait for the stream. */
static void end_hopeless_waits(void) {
    if (cairn_backlogs_are_locked_here()) {
        cairn_backlogs_note_change();
    } else if (!cairn_in_host_function()) {
        cairn_backlogs_lock();
        cairn_backlogs_note_change();
        cairn_backlogs_unlock();
    }
}

void cairn_event_step_drop(cairn_event_step step) {
    if (step.action == CAIRN_EVENT_RECORD && atomic_fetch_sub(&step.event->recorders, 1) == 1)
        end_hopeless_waits();
    if (atomic_fetch_sub(&step.event->holds, 1) == 1) {
        cairn_vector_clock_clear(&step.event->order);
        cairn_vector_clock_clear(&step.event->captured_order);
        free(step.event);
    }
}

cairn_status cairn_external_event_create(cairn_external_event **out) {
    CAIRN_REQUIRE_POINTER(out);
    *out = calloc(1, sizeof **out);
    if (!*out)
        return CAIRN_NO_HEAP("an event");
    cairn_event_step_hold(*out, CAIRN_EVENT_RECORD);
    return CAIRN_OK;
}

void cairn_external_event_destroy(cairn_external_event *event) {
    if (event && !cairn_is_forked_child())
        cairn_event_step_drop((cairn_event_step){event, CAIRN_EVENT_RECORD});
}

static cairn_status wait_for_record(const cairn_external_event *event, cairn_stream *stream) {
    if (!event->stream)
        return CAIRN_FAIL(
            CAIRN_BAD_STATE,
            "This stream waited for an ExternalEvent that was deleted with no record. "
            "Its work has gone on without that wait");
    const cairn_point point = {cairn_queue_timeline(event->stream->queue), event->ticket};
    return cairn_queue_wait(stream->queue, &stream->client, point, CAIRN_BACKLOG_MODE);
}

bool cairn_event_step_advance(cairn_event_step step, cairn_stream *stream) {
    cairn_external_event *event = step.event;
    if (cairn_is_sanitizing() && step.action == CAIRN_EVENT_RECORD)
        cairn_order_record(&event->order, &stream->strand);
    if (step.action != CAIRN_EVENT_WAIT) {
        event->ticket = atomic_load(&stream->client.last_ticket);
        event->stream = step.action == CAIRN_EVENT_RECORD ? stream : NULL;
        cairn_backlogs_note_change();
        return true;
    }
    if (!event->stream && atomic_load(&event->recorders) > 0)
        return false;
    if (cairn_is_sanitizing())
        cairn_order_wait(&stream->strand, &event->order);
    cairn_keep_any_error(&stream->client.errors, wait_for_record(event, stream));
    return true;
}

static bool advance(cairn_deferred *work) {
    const deferred_action *self = (deferred_action *)work;
    if (!cairn_event_step_advance(self->step, self->stream))
        return false;
    cairn_event_step_drop(self->step);
    return true;
}

cairn_status cairn_queue_event_action(cairn_stream *stream, cairn_event_action action,
                                      cairn_external_event *event) {
    deferred_action *self = malloc(sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("an event's action");
    *self = (deferred_action){{advance, NULL}, stream, cairn_event_step_hold(event, action)};
    cairn_backlog_add(&stream->backlog, &self->work);
    return CAIRN_OK;
}
