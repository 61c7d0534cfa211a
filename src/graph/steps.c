#include "graph/steps.h"

#include "graph/random_keys.h"
#include "graph/recorder.h"
#include "graph/sanitizing.h"

/* One replay of a graph, and how far it has been queued. */
typedef struct deferred_replay {
    cairn_deferred work;
    cairn_stream *stream;
    cairn_replayer *last;
    int next_step;
    cairn_status status;
    cairn_call_site *site; /* NULL unless the sanitizer checks it */
    cairn_random_key keys[];
} deferred_replay;

static cairn_status add_step(cairn_capture *capture, cairn_step **out) {
    *out = calloc(1, sizeof **out);
    return cairn_list_adopt(&capture->steps, *out);
}

cairn_status cairn_steps_add_subgraph(cairn_capture *capture, cairn_task_group **out) {
    cairn_step *step = NULL;
    cairn_task_group *group = calloc(1, sizeof *group);
    cairn_replayer *ops = calloc(1, sizeof *ops);
    cairn_capture *part = calloc(1, sizeof *part);
    cairn_status status =
        group && ops && part ? add_step(capture, &step) : CAIRN_NO_HEAP("a subgraph");
    if (status != CAIRN_OK) {
        free(group);
        free(ops);
        free(part);
        return status;
    }
    cairn_recording_cut(capture, part);
    ops->capture = part;
    group->ops = ops;
    atomic_store(&group->holds, 1);
    *out = step->subgraph = group;
    return CAIRN_OK;
}

cairn_status cairn_steps_add_event(cairn_capture *capture, cairn_event_action action,
                                   cairn_external_event *event) {
    cairn_task_group *before = NULL;
    cairn_step *step = NULL;
    CAIRN_TRY(capture->trace.op_count > 0 ? cairn_steps_add_subgraph(capture, &before) : CAIRN_OK);
    CAIRN_TRY(add_step(capture, &step));
    step->event = cairn_event_step_hold(event, action);
    return CAIRN_OK;
}

cairn_status cairn_steps_compile(const cairn_capture *capture, cairn_arena *arena,
                                 size_t *memory_size) {
    for (int i = 0; i < capture->steps.count; i++) {
        cairn_task_group *subgraph = ((cairn_step *)capture->steps.items[i])->subgraph;
        if (!subgraph)
            continue;
        CAIRN_TRY(cairn_replayer_compile(subgraph->ops));
        subgraph->ops->arena = arena;
        if (subgraph->ops->executable->memory_size > *memory_size)
            *memory_size = subgraph->ops->executable->memory_size;
        cairn_backlogs_lock();
        subgraph->is_ready = true;
        cairn_backlogs_unlock();
    }
    return CAIRN_OK;
}

static cairn_status try_queueing(const deferred_replay *self, cairn_replayer *ops,
                                 bool has_own_keys) {
    CAIRN_TRY(cairn_stream_catch_up(self->stream));
    if (has_own_keys)
        return cairn_queue_replay(ops, self->stream, NULL, CAIRN_BACKLOG_MODE);
    return cairn_queue_replay_with_keys(ops, self->stream, self->keys,
                                        self->last->capture->key_sources.count);
}

/* Ops that cannot be queued end the replay's work, but its events still act, as other streams count
 * on them. */
static void queue_ops(deferred_replay *self, cairn_replayer *ops, bool has_own_keys) {
    if (self->status != CAIRN_OK || ops->capture->trace.op_count == 0)
        return;
    if (self->site)
        cairn_keep_any_error(&self->stream->client.errors,
                             cairn_sanitize_replay(self->stream, ops->capture, NULL, self->site));
    self->status = try_queueing(self, ops, has_own_keys);
    cairn_keep_any_error(&self->stream->client.errors, self->status);
}

static bool advance(cairn_deferred *work) {
    deferred_replay *self = (deferred_replay *)work;
    const cairn_list *steps = &self->last->capture->steps;
    for (; self->next_step < steps->count; self->next_step++) {
        const cairn_step *step = steps->items[self->next_step];
        if (step->subgraph)
            queue_ops(self, step->subgraph->ops, step->subgraph->is_updated);
        else if (!cairn_event_step_advance(step->event, self->stream))
            return false;
    }
    queue_ops(self, self->last, false);
    if (self->site)
        cairn_call_site_drop(self->site);
    atomic_fetch_sub(&self->last->held_replays, 1);
    return true;
}

static void clear_stamps(const cairn_replayer *last) {
    const cairn_list *steps = &last->capture->steps;
    cairn_backlogs_lock();
    for (int i = 0; i < steps->count; i++) {
        const cairn_step *step = steps->items[i];
        if (step->subgraph)
            cairn_clear_written_stamps(step->subgraph->ops, NULL);
    }
    cairn_backlogs_unlock();
    cairn_clear_written_stamps(last, NULL);
}

cairn_status cairn_steps_replay(cairn_replayer *last, cairn_stream *stream) {
    cairn_capture *capture = last->capture;
    deferred_replay *self =
        calloc(1, sizeof *self + (size_t)capture->key_sources.count * sizeof *self->keys);
    cairn_status status =
        self ? cairn_take_replay_keys(capture, self->keys) : CAIRN_NO_HEAP("a replay");
    if (status != CAIRN_OK) {
        free(self);
        return status;
    }
    self->work.advance = advance;
    self->stream = stream;
    self->last = last;
    if (cairn_is_sanitizing() && !(self->site = cairn_call_site_create(&stream->strand, true)))
        cairn_sanitizer_out_of_memory();
    atomic_fetch_add(&last->held_replays, 1);
    cairn_backlog_add(&stream->backlog, &self->work);
    if (cairn_backlog_holds(&stream->backlog))
        clear_stamps(last);
    return CAIRN_OK;
}

void cairn_subgraph_destroy(void *ops) {
    cairn_replayer *replayer = ops;
    cairn_replayer_clear(replayer);
    cairn_capture_destroy(replayer->capture);
    free(replayer);
}

void cairn_task_group_release(cairn_task_group *group) {
    if (group && atomic_fetch_sub(&group->holds, 1) == 1)
        free(group);
}

static void end_step(void *item) {
    const cairn_step step = *(cairn_step *)item;
    free(item);
    if (!step.subgraph) {
        cairn_event_step_drop(step.event);
        return;
    }
    cairn_backlogs_lock();
    cairn_replayer *ops = step.subgraph->ops;
    step.subgraph->ops = NULL;
    step.subgraph->is_ready = false;
    cairn_backlogs_unlock();
    cairn_subgraph_destroy(ops);
    cairn_list_clear(&step.subgraph->replaced, cairn_subgraph_destroy);
    cairn_task_group_release(step.subgraph);
}

void cairn_steps_clear(cairn_capture *capture) {
    cairn_list_clear(&capture->steps, end_step);
}
