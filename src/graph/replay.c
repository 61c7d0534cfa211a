#include "graph/replay.h"

#include <string.h>
#include <time.h>

#include "base/process.h"
#include "base/spans.h"
#include "graph/random_keys.h"
#include "graph/run.h"
#include "memory/pager/pager.h"
#include "stream/paged_task.h"

typedef struct queue_frame {
    const cairn_queue *queue; /* NULL until the first replay */
    cairn_frame *frame;
} queue_frame;

typedef struct replay_task {
    cairn_task task;
    cairn_paged_work paged;
    cairn_replayer *replayer; /* NULL once the task has run, as the graph may then end */
    cairn_frame *frame;
    char *workspace;
    int binding_count;
    cairn_binding bindings[]; /* and after them, the random keys */
} replay_task;

/* A backlog may be queueing a graph's replay on one thread while another thread calls it. */
static pthread_mutex_t frames_lock = PTHREAD_MUTEX_INITIALIZER;

static cairn_random_key *keys_of(replay_task *self) {
    return (cairn_random_key *)(self->bindings + self->binding_count);
}

static void free_frame(void *item) {
    cairn_frame_destroy(((queue_frame *)item)->frame);
    free(item);
}

static cairn_status find_frame(cairn_replayer *replayer, const cairn_queue *queue,
                               cairn_frame **out) {
    for (int i = 0; i < replayer->frames.count; i++) {
        queue_frame *entry = replayer->frames.items[i];
        if (entry->queue == queue || !entry->queue) {
            entry->queue = queue;
            *out = entry->frame;
            return CAIRN_OK;
        }
    }
    CAIRN_TRY(cairn_frame_create(replayer->executable, replayer->capture->buffers.items, out));
    queue_frame *entry = malloc(sizeof *entry);
    if (entry)
        *entry = (queue_frame){queue, *out};
    cairn_status status = cairn_list_adopt(&replayer->frames, entry);
    if (status != CAIRN_OK)
        cairn_frame_destroy(*out);
    return status;
}

cairn_status cairn_replayer_compile(cairn_replayer *replayer) {
    cairn_frame *first = NULL;
    CAIRN_TRY(cairn_executable_create(&replayer->capture->trace, &replayer->executable));
    return find_frame(replayer, NULL, &first);
}

void cairn_replayer_clear(cairn_replayer *replayer) {
    cairn_list_clear(&replayer->frames, free_frame);
    cairn_executable_destroy(replayer->executable);
    replayer->executable = NULL;
}

/* Another queue's replay may be paused with the lock, and this queue is then paused too. */
static void lock_arena(cairn_arena *arena, cairn_timeline *own) {
    if (!own) {
        pthread_mutex_lock(&arena->lock);
        return;
    }
    for (;;) {
        struct timespec soon;
        clock_gettime(CLOCK_REALTIME, &soon);
        soon.tv_sec++;
        if (pthread_mutex_timedlock(&arena->lock, &soon) == 0)
            break;
        cairn_timeline *holder = atomic_load(&arena->holder);
        if (holder)
            cairn_timeline_share_pause(own, holder);
    }
    cairn_timeline_resume(own);
    atomic_store(&arena->holder, own);
}

static cairn_status cut_into_tiles(replay_task *self, const cairn_buffer *arena) {
    const cairn_plan *plan = &self->frame->executable->plan;
    CAIRN_TRY(cairn_access_plan_keep(self->paged.plan, arena));
    for (int i = 0; i < plan->code.op_count; i += plan->ops[i].launch_length)
        CAIRN_TRY(cairn_tile_launch(&self->paged.tiles, &self->frame->jobs[i],
                                    plan->ops[i].launch_length));
    return cairn_publish_tiles(&self->paged.tiles, self->paged.plan);
}

/* The tiles are chosen only now, since they depend on the temporaries' addresses. */
static cairn_status run_paged(replay_task *self, const cairn_runner *runner) {
    static atomic_bool has_said;
    const cairn_executable *executable = self->frame->executable;
    if (executable->check)
        cairn_warn_once(&has_said, "fused kernels are not checked while tensors are being placed");
    cairn_tile_runner tiles = cairn_begin_paged_run(&self->paged, runner, true);
    cairn_buffer *arena = NULL;
    cairn_status status = cairn_allocate_paged(tiles.scratch, executable->plan.arena_size, &arena);
    cairn_frame_bind(self->frame, self->bindings, cairn_buffer_address(arena),
                     arena ? arena->paged : NULL);
    if (status == CAIRN_OK)
        status = cut_into_tiles(self, arena);
    if (status == CAIRN_OK)
        status = cairn_run_frame(self->frame, keys_of(self), &tiles);
    else
        cairn_fail_frame(self->frame, status);
    cairn_buffer_free(arena);
    status = cairn_end_paged_run(&tiles, &self->task, runner, status);
    cairn_paged_work_clear(&self->paged);
    return status;
}

static cairn_status run_whole(replay_task *self, const cairn_replayer *replayer) {
    cairn_frame_bind(self->frame, self->binding_count > 0 ? self->bindings : NULL,
                     replayer->uses_workspace ? self->workspace : replayer->arena->data, NULL);
    return cairn_run_frame(self->frame, keys_of(self), NULL);
}

static void count_as_ended(replay_task *self) {
    if (self->replayer)
        atomic_fetch_sub(&self->replayer->replays, 1);
    self->replayer = NULL;
}

static cairn_status run(cairn_task *task, const cairn_runner *runner) {
    replay_task *self = (replay_task *)task;
    const cairn_replayer *replayer = self->replayer;
    bool takes_turns = !replayer->uses_workspace || replayer->executable->shares_state;
    if (takes_turns)
        lock_arena(replayer->arena, self->paged.plan ? runner->timeline : NULL);
    cairn_status status = self->paged.plan ? run_paged(self, runner) : run_whole(self, replayer);
    if (takes_turns)
        pthread_mutex_unlock(&replayer->arena->lock);
    count_as_ended(self);
    return status;
}

static void clear(cairn_task *task) {
    replay_task *self = (replay_task *)task;
    count_as_ended(self);
    cairn_paged_work_clear(&self->paged);
    for (int i = 0; i < self->binding_count; i++)
        cairn_buffer_drop(self->bindings[i].buffer);
}

static void set_up(replay_task *self, cairn_replayer *replayer, const cairn_binding *bindings) {
    static const cairn_task_type type = {run, clear};
    self->task.type = &type;
    self->task.name = "replay";
    self->paged = (cairn_paged_work){0};
    self->replayer = replayer;
    self->workspace = NULL;
    self->binding_count = replayer->capture->parameter_count;
    atomic_fetch_add(&replayer->replays, 1);
    for (int i = 0; i < self->binding_count; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a graph with parameters has bindings
        self->bindings[i] = bindings[i];
        cairn_buffer_hold(bindings[i].buffer);
    }
}

void cairn_clear_written_stamps(const cairn_replayer *replayer, const cairn_binding *bindings) {
    const cairn_executable *executable = replayer->executable;
    for (int i = 0; i < executable->shared_slot_count; i++) {
        int slot = executable->shared_slots[i];
        const cairn_slot *own = &executable->source->slots[slot];
        if (!executable->plan.slots[slot].is_written)
            continue;
        if (own->kind != CAIRN_SLOT_PARAMETER)
            cairn_buffer_clear_stamp(replayer->capture->buffers.items[slot]);
        else // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): as in set_up
            cairn_buffer_clear_stamp(bindings[own->parameter].buffer);
    }
}

static cairn_status equip(replay_task *self, cairn_stream *stream, int mode, cairn_block **block) {
    cairn_replayer *replayer = self->replayer;
    size_t memory_size = replayer->executable->memory_size;
    CAIRN_TRY(mode == 0 ? cairn_take_error(&stream->client.errors) : CAIRN_OK);
    pthread_mutex_lock(&frames_lock);
    const cairn_status found = find_frame(replayer, stream->queue, &self->frame);
    pthread_mutex_unlock(&frames_lock);
    CAIRN_TRY(found);
    if (cairn_pager_is_on()) {
        self->task.may_pause = true;
        CAIRN_TRY(cairn_access_plan_begin(&self->paged.plan));
        for (int i = 0; i < self->binding_count; i++)
            CAIRN_TRY(cairn_access_plan_keep(self->paged.plan, self->bindings[i].buffer));
    } else if (replayer->uses_workspace && memory_size > 0) {
        CAIRN_TRY(cairn_pool_take(cairn_queue_workspace(stream->queue), memory_size, true, block));
        self->workspace = (*block)->data;
    }
    return CAIRN_OK;
}

/* With no `keys`, it takes the capture's own. That comes last, as it moves the generators on. */
static cairn_status add_replay(cairn_replayer *replayer, cairn_stream *stream,
                               const cairn_binding *bindings, const cairn_random_key *keys,
                               int key_count, int mode) {
    cairn_capture *capture = replayer->capture;
    size_t size = sizeof(replay_task) + (size_t)capture->parameter_count * sizeof *bindings +
                  (size_t)key_count * sizeof *keys;
    cairn_task *task = NULL;
    cairn_block *block = NULL;
    int64_t began = cairn_span_begin();
    cairn_clear_written_stamps(replayer, bindings);
    cairn_queue_lock(stream->queue);
    cairn_status status = cairn_queue_new_task(stream->queue, &stream->client, size, mode, &task);
    if (status == CAIRN_OK) {
        set_up((replay_task *)task, replayer, bindings);
        status = equip((replay_task *)task, stream, mode, &block);
        if (keys)
            memcpy(keys_of((replay_task *)task), keys, (size_t)key_count * sizeof *keys);
        else if (status == CAIRN_OK)
            status = cairn_take_replay_keys(capture, keys_of((replay_task *)task));
        status = cairn_queue_add(stream->queue, task, mode, status);
    }
    if (block)
        cairn_pool_give_back(block);
    cairn_queue_unlock(stream->queue);
    cairn_span_end(began, CAIRN_TRACK_CALLER, "replay");
    return status;
}

cairn_status cairn_queue_replay(cairn_replayer *replayer, cairn_stream *stream,
                                const cairn_binding *bindings, int mode) {
    return add_replay(replayer, stream, bindings, NULL, replayer->capture->key_sources.count, mode);
}

cairn_status cairn_queue_replay_with_keys(cairn_replayer *replayer, cairn_stream *stream,
                                          const cairn_random_key *keys, int key_count) {
    return add_replay(replayer, stream, NULL, keys, key_count, CAIRN_BACKLOG_MODE);
}
