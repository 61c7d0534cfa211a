/* Changing some of a graph's ops after its capture, and the events that make a replay wait for
 * that. This header is not installed, and anything in it may change. */
#ifndef CAIRN_PRIVATE_UPDATES_H
#define CAIRN_PRIVATE_UPDATES_H

#include "cairn/graph.h"

CAIRN_BEGIN_DECLS

/* The ops that a stream captured between a begin and an end. It may outlive its graph. */
typedef struct cairn_task_group cairn_task_group;

CAIRN_API cairn_status cairn_task_group_begin(cairn_stream *stream);
CAIRN_API cairn_status cairn_task_group_end(cairn_stream *stream, cairn_task_group **out);

/* Ends the caller's handle, and leaves the graph as it is. Accepts NULL. */
CAIRN_API void cairn_task_group_release(cairn_task_group *group);

/* What this thread launches between these two does not run, and takes the place of the group's ops
 * in each replay that reaches them afterwards. Neither call waits. A failure leaves the group as it
 * was. */
CAIRN_API cairn_status cairn_task_update_begin(cairn_stream *stream, cairn_task_group *group);
CAIRN_API cairn_status cairn_task_update_end(cairn_stream *stream);

/* Drops this thread's open update, if it has one. */
CAIRN_API void cairn_task_update_cancel(void);

/* A flag that streams set, wait for and clear. Unlike a cairn_event, it may be waited for before it
 * is recorded, and a capture keeps each of these as a step of every replay.
 *
 * A stream that waits for it while it is clear is held: its later work is kept back, and other
 * streams go on. Waiting for a held stream fails with CAIRN_BAD_STATE after ten seconds, and loses
 * nothing. */
typedef struct cairn_external_event cairn_external_event;

typedef enum cairn_event_action {
    CAIRN_EVENT_RECORD = 0,
    CAIRN_EVENT_WAIT = 1,
    CAIRN_EVENT_RESET = 2
} cairn_event_action;

CAIRN_API cairn_status cairn_external_event_create(cairn_external_event **out);

/* A stream that still waits for it, with no record to come, gets an error and goes on. Accepts
 * NULL. */
CAIRN_API void cairn_external_event_destroy(cairn_external_event *event);

CAIRN_API cairn_status cairn_external_event_submit(cairn_stream *stream, cairn_event_action action,
                                                   cairn_external_event *event);

CAIRN_END_DECLS
#endif
