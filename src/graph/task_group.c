/* Task groups: marking some of a capture's ops, and replacing them. */
#include "base/process.h"
#include "graph/recorder.h"
#include "graph/steps.h"

/* This thread's open update. */
static _Thread_local struct {
    cairn_task_group *group;
    cairn_replayer *ops;
} update;

/* With the captures' lock held, after success. */
static cairn_status lock_capture(cairn_stream *stream, const char *call, cairn_capture **out) {
    CAIRN_TRY(cairn_stream_check(stream));
    *out = cairn_recording_lock(stream);
    if (*out && cairn_records_streams(*out))
        return CAIRN_OK;
    if (*out)
        cairn_captures_unlock(CAIRN_OK);
    return CAIRN_FAIL(CAIRN_BAD_STATE, "%s needs a stream that an NPUGraph is capturing", call);
}

static cairn_status open_group(cairn_capture *capture, const cairn_stream *stream) {
    cairn_task_group *before = NULL;
    if (capture->recorder->group_stream)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "graph_task_group_begin: a task group is open already");
    CAIRN_TRY(capture->trace.op_count > 0 ? cairn_steps_add_subgraph(capture, &before) : CAIRN_OK);
    capture->recorder->group_stream = stream;
    return CAIRN_OK;
}

cairn_status cairn_task_group_begin(cairn_stream *stream) {
    cairn_capture *capture = NULL;
    CAIRN_TRY(lock_capture(stream, "graph_task_group_begin", &capture));
    return cairn_captures_unlock(open_group(capture, stream));
}

static cairn_status close_group(cairn_capture *capture, const cairn_stream *stream,
                                cairn_task_group **out) {
    if (capture->recorder->group_stream != stream)
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "graph_task_group_end: no task group is open on this stream");
    CAIRN_TRY(cairn_steps_add_subgraph(capture, out));
    atomic_fetch_add(&(*out)->holds, 1);
    capture->recorder->group_stream = NULL;
    return CAIRN_OK;
}

cairn_status cairn_task_group_end(cairn_stream *stream, cairn_task_group **out) {
    cairn_capture *capture = NULL;
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(lock_capture(stream, "graph_task_group_end", &capture));
    return cairn_captures_unlock(close_group(capture, stream, out));
}

/* With the backlogs' lock. */
static cairn_status check_ready(const cairn_task_group *group) {
    if (!group->is_ready)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "Cannot update this task group: its graph %s",
                          group->ops ? "is still being captured" : "has been reset or deleted");
    return CAIRN_OK;
}

static void discard(cairn_replayer *ops) {
    if (!ops->capture) {
        free(ops);
        return;
    }
    cairn_recording_abandon(ops->capture);
    cairn_subgraph_destroy(ops);
}

cairn_status cairn_task_update_begin(cairn_stream *stream, cairn_task_group *group) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(group);
    if (update.group)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "graph_task_update_begin: this thread's last update is "
                                           "still open; graph_task_update_end must come first");
    CAIRN_TRY(cairn_refuse_under_capture(stream, "update a task group"));
    cairn_backlogs_lock();
    cairn_status status = check_ready(group);
    cairn_backlogs_unlock();
    CAIRN_TRY(status);
    cairn_replayer *ops = calloc(1, sizeof *ops);
    if (!ops)
        return CAIRN_NO_HEAP("an update");
    status = cairn_recording_open(NULL, stream->pool, CAIRN_CAPTURE_RELAXED, &ops->capture);
    if (status != CAIRN_OK) {
        discard(ops);
        return status;
    }
    atomic_fetch_add(&group->holds, 1);
    update.group = group;
    update.ops = ops;
    return CAIRN_OK;
}

static cairn_status compile_update(cairn_replayer *ops) {
    CAIRN_TRY(cairn_recording_close(ops->capture, NULL, 0));
    if (ops->capture->trace.op_count == 0)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "graph_task_update_end: no op was launched in the "
                                           "update, so the task group keeps the ops that it had");
    ops->uses_workspace = true;
    return cairn_replayer_compile(ops);
}

/* With the backlogs' lock. Gives one of the replaced ops that no replay needs, or NULL. */
static cairn_replayer *take_idle(cairn_list *replaced) {
    for (int i = 0; i < replaced->count; i++) {
        cairn_replayer *ops = replaced->items[i];
        if (atomic_load(&ops->replays) == 0) {
            replaced->items[i] = replaced->items[--replaced->count];
            return ops;
        }
    }
    return NULL;
}

static cairn_status replace(cairn_task_group *group, cairn_replayer *ops) {
    CAIRN_TRY(check_ready(group));
    CAIRN_TRY(cairn_list_add(&group->replaced, group->ops));
    ops->arena = group->ops->arena;
    group->ops = ops;
    group->is_updated = true;
    return CAIRN_OK;
}

/* Ending ops may run the adapter's code, so it is done without the lock. */
static cairn_status install(cairn_task_group *group, cairn_replayer *ops) {
    cairn_backlogs_lock();
    const cairn_status status = replace(group, ops);
    cairn_replayer *idle = NULL;
    while (group->is_ready && (idle = take_idle(&group->replaced)) != NULL) {
        cairn_backlogs_unlock();
        cairn_subgraph_destroy(idle);
        cairn_backlogs_lock();
    }
    cairn_backlogs_unlock();
    return status;
}

cairn_status cairn_task_update_end(cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    cairn_task_group *group = update.group;
    if (!group)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "graph_task_update_end: this thread has no update open");
    cairn_replayer *ops = update.ops;
    update.group = NULL;
    cairn_status status = compile_update(ops);
    if (status == CAIRN_OK)
        status = install(group, ops);
    if (status != CAIRN_OK)
        discard(ops);
    cairn_task_group_release(group);
    return status;
}

void cairn_task_update_cancel(void) {
    if (!update.group || cairn_is_forked_child())
        return;
    discard(update.ops);
    cairn_task_group_release(update.group);
    update.group = NULL;
}

static cairn_status capture_action(cairn_capture *capture, cairn_stream *stream,
                                   cairn_event_action action, cairn_external_event *event) {
    if (!cairn_records_streams(capture) || capture->recorder->group_stream)
        return CAIRN_REFUSE(CAIRN_REASON_UNDER_CAPTURE,
                            "Cannot use an ExternalEvent inside a task group, an update or a "
                            "compiled function");
    if (cairn_is_sanitizing() && action == CAIRN_EVENT_RECORD)
        cairn_order_record(&event->captured_order, &stream->captured_strand);
    if (cairn_is_sanitizing() && action == CAIRN_EVENT_WAIT)
        cairn_order_wait(&stream->captured_strand, &event->captured_order);
    return cairn_steps_add_event(capture, action, event);
}

cairn_status cairn_external_event_submit(cairn_stream *stream, cairn_event_action action,
                                         cairn_external_event *event) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(event);
    CAIRN_REQUIRE((unsigned)action <= CAIRN_EVENT_RESET, "%d is not an action", (int)action);
    cairn_capture *capture = cairn_recording_lock(stream);
    return capture ? cairn_captures_unlock(capture_action(capture, stream, action, event))
                   : cairn_queue_event_action(stream, action, event);
}
