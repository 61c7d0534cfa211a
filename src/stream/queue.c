#include "stream/queue.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "base/process.h"
#include "base/spans.h"
#include "cpu/cpu.h"
#include "ir/validity.h"
#include "memory/pager/pager.h"
#include "stream/generator.h"

enum {
    /* Longer than the gaps between a Python program's ops, so a busy caller never pays to wake. */
    WORKER_SPIN_NS = 50000,
    /* A caller that finds the ring full sleeps until this many slots are free, not just one. */
    REFILL_SLOTS = 64,
    /* After this long one will do, so that a caller behind long ops still gets to its signals. */
    REFILL_NS = 50000000,
    /* Tasks are sized in steps of this, so that most can be reused for the next op. */
    TASK_UNIT = 512
};

struct cairn_queue {
    cairn_timeline timeline;

    /* Whoever sets `running` runs the tasks: the queue's thread, or one that waits for them. */
    _Alignas(CAIRN_CACHE_LINE) atomic_bool running;
    _Alignas(CAIRN_CACHE_LINE) cairn_signal work;
    cairn_pool *workspace;
    int number;

    /* How a task that is in its call ends. Whoever clears the flag decides where that goes: the
     * queue's thread puts it here, and a caller that has stopped waiting leaves it to the stream.
     */
    atomic_bool caller_waits;
    cairn_status call_status;
    char call_message[CAIRN_MESSAGE_SIZE];

    /* Callers take turns through this lock, which no task ever needs. They also recycle finished
     * tasks, so that buffers' counts stay in one core's cache. */
    _Alignas(CAIRN_CACHE_LINE) pthread_mutex_t lock;
    bool has_thread;
    uint64_t recycled;
    cairn_task *spare;
    cairn_task *ring[CAIRN_RING_SLOTS]; /* ticket t is in slot t % CAIRN_RING_SLOTS */
};

static _Thread_local uint64_t queued_here; /* tasks that this thread has queued */

cairn_status cairn_queue_create(int device, cairn_queue **out) {
    static atomic_int count;
    cairn_queue *queue = aligned_alloc(CAIRN_CACHE_LINE, sizeof *queue);
    if (!queue)
        return CAIRN_NO_HEAP("a task queue");
    memset(queue, 0, sizeof *queue);
    cairn_status status = cairn_pool_create(device, CAIRN_POOL_WORKSPACE, &queue->workspace);
    if (status != CAIRN_OK) {
        free(queue);
        return status;
    }
    pthread_mutex_init(&queue->lock, NULL);
    queue->number = atomic_fetch_add(&count, 1);
    cairn_timeline_start(&queue->timeline);
    *out = queue;
    return CAIRN_OK;
}

cairn_timeline *cairn_queue_timeline(cairn_queue *queue) {
    return &queue->timeline;
}

static bool has_tasks(cairn_queue *queue) {
    return !cairn_timeline_reached(&queue->timeline, atomic_load(&queue->timeline.issued));
}

static cairn_status run_task(cairn_queue *queue, cairn_task *task, bool is_in_ring) {
    static const char *const names[] = {
        [CAIRN_TASK_REPLAY] = "replay", [CAIRN_TASK_WAIT] = "wait", [CAIRN_TASK_STAMP] = "event"};
    int64_t began = cairn_span_begin();
    cairn_span_queue = queue->number;
    cairn_status status =
        cairn_task_run(task, &(cairn_runner){queue->workspace, is_in_ring ? &queue->timeline : NULL,
                                             is_in_ring && !task->is_in_call});
    cairn_span_end(began, CAIRN_TRACK_QUEUE,
                   task->kind == CAIRN_TASK_OP ? task->op.name : names[task->kind]);
    return status;
}

static void report(cairn_queue *queue, const cairn_task *task, cairn_status status) {
    if (task->is_in_call && atomic_exchange(&queue->caller_waits, false)) {
        queue->call_status = status;
        snprintf(queue->call_message, sizeof queue->call_message, "%s", cairn_last_error());
    } else if (status != CAIRN_OK) {
        cairn_stream_keep_error(task->stream, status);
    }
}

/* Runs tasks up to `last` or the deadline, unless another thread is running them. */
static void try_running(cairn_queue *queue, uint64_t last, int64_t deadline) {
    if (atomic_exchange(&queue->running, true))
        return;
    uint64_t ticket = atomic_load(&queue->timeline.done) + 1;
    for (; ticket <= last && ticket <= atomic_load(&queue->timeline.issued); ticket++) {
        cairn_task *task = queue->ring[ticket % CAIRN_RING_SLOTS];
        if (task->kind == CAIRN_TASK_WAIT && deadline != CAIRN_NEVER &&
            !cairn_timeline_wait_until(task->wait.timeline, task->wait.ticket, deadline))
            break;
        report(queue, task, run_task(queue, task, true));
        cairn_timeline_finish(&queue->timeline, ticket);
        if (cairn_has_passed(deadline))
            break;
    }
    atomic_store(&queue->running, false);
    if (has_tasks(queue))
        cairn_signal_notify(&queue->work);
}

static bool needs_running(void *context) {
    cairn_queue *queue = context;
    return has_tasks(queue) && !atomic_load(&queue->running);
}

static void *work(void *context) {
    cairn_queue *queue = context;
    for (;;) {
        cairn_signal_await(&queue->work, needs_running, queue, WORKER_SPIN_NS);
        try_running(queue, UINT64_MAX, CAIRN_NEVER);
    }
    return NULL;
}

static bool finish_by(cairn_queue *queue, uint64_t ticket, int64_t deadline) {
    if (cairn_timeline_reached(&queue->timeline, ticket))
        return true;
    int64_t began = cairn_span_begin();
    /* A task that pauses keeps its thread, so under the pager only the queue's own runs them. */
    if (!cairn_pager_is_on())
        try_running(queue, ticket, deadline);
    if (!cairn_timeline_reached(&queue->timeline, ticket))
        cairn_cpu_help_until((cairn_point){&queue->timeline, ticket}, deadline);
    bool has_finished = cairn_timeline_wait_until(&queue->timeline, ticket, deadline);
    cairn_span_end(began, CAIRN_TRACK_CALLER, "wait");
    return has_finished;
}

static cairn_status finish(cairn_queue *queue, uint64_t ticket, bool may_interrupt) {
    if (cairn_timeline_reached(&queue->timeline, ticket))
        return CAIRN_OK;
    int64_t began = cairn_pager_is_on() ? cairn_os_now_ns() : CAIRN_NEVER;
    for (;;) {
        int64_t deadline = may_interrupt ? cairn_next_interrupt_check() : CAIRN_NEVER;
        if (finish_by(queue, ticket, began == CAIRN_NEVER ? deadline : cairn_next_pause_check()))
            return CAIRN_OK;
        CAIRN_TRY(cairn_timeline_check_pause(&queue->timeline, began));
        uint64_t before = queued_here;
        CAIRN_TRY(may_interrupt ? cairn_check_for_interrupt() : CAIRN_OK);
        /* The caller may be about to touch memory that the check's own ops use. */
        if (queued_here != before)
            ticket = atomic_load(&queue->timeline.issued);
    }
}

cairn_status cairn_queue_finish(cairn_queue *queue, uint64_t ticket) {
    return finish(queue, ticket, true);
}

cairn_status cairn_queue_drain(cairn_queue *queue) {
    return cairn_queue_finish(queue, atomic_load(&queue->timeline.issued));
}

cairn_status cairn_queue_check_pause(cairn_queue *queue) {
    return cairn_timeline_check_pause(&queue->timeline, 1);
}

cairn_status cairn_queue_rest(cairn_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    return finish(queue, atomic_load(&queue->timeline.issued), false);
}

void cairn_queue_resume(cairn_queue *queue) {
    pthread_mutex_unlock(&queue->lock);
}

static void put_by(cairn_queue *queue, cairn_task *task) {
    cairn_task_clear(task);
    task->next = queue->spare;
    queue->spare = task;
}

static cairn_status make_room(cairn_queue *queue, bool runs_here) {
    uint64_t issued = atomic_load_explicit(&queue->timeline.issued, memory_order_relaxed);
    /* Looking at the other thread's progress costs a cache miss, so it is done only when needed. */
    if (!runs_here && queue->spare && issued - queue->recycled < CAIRN_RING_SLOTS)
        return CAIRN_OK;
    if (runs_here)
        CAIRN_TRY(finish(queue, issued, false));
    else if (issued - atomic_load(&queue->timeline.done) >= CAIRN_RING_SLOTS &&
             !cairn_timeline_wait_until(&queue->timeline, issued - CAIRN_RING_SLOTS + REFILL_SLOTS,
                                        cairn_os_now_ns() + REFILL_NS))
        CAIRN_TRY(cairn_timeline_wait(&queue->timeline, issued - CAIRN_RING_SLOTS + 1));
    for (uint64_t done = atomic_load(&queue->timeline.done); queue->recycled < done;)
        put_by(queue, queue->ring[++queue->recycled % CAIRN_RING_SLOTS]);
    return CAIRN_OK;
}

static cairn_status take_task(cairn_stream *stream, size_t size, int mode, cairn_task **out) {
    cairn_queue *queue = stream->queue;
    if (!queue->has_thread && (mode != 0 || cairn_pager_is_on())) {
        CAIRN_TRY(cairn_os_start_thread("cairn-queue", work, queue));
        queue->has_thread = true;
    }
    CAIRN_TRY(make_room(queue, mode == 0));
    cairn_task *task = queue->spare;
    if (task)
        queue->spare = task->next;
    if (!task || task->capacity < size) {
        free(task);
        size = (size_t)cairn_round_up((int64_t)size, TASK_UNIT);
        task = malloc(size);
        if (!task)
            return CAIRN_NO_HEAP("a task");
        task->capacity = size;
    }
    task->stream = stream;
    task->access_plan = NULL;
    *out = task;
    return CAIRN_OK;
}

static uint64_t push(cairn_queue *queue, cairn_task *task, bool is_in_call) {
    uint64_t ticket = atomic_load_explicit(&queue->timeline.issued, memory_order_relaxed) + 1;
    cairn_stream *stream = task->stream;
    task->is_in_call = is_in_call;
    queued_here++;
    queue->ring[ticket % CAIRN_RING_SLOTS] = task;
    atomic_store(&queue->timeline.issued, ticket);
    atomic_store_explicit(&stream->last_ticket, ticket, memory_order_release);
    cairn_signal_notify(&queue->work);
    return ticket;
}

/* Has the queue's thread run the task, and gives its status as if it had run here. */
static cairn_status push_and_wait(cairn_queue *queue, cairn_task *task) {
    atomic_store(&queue->caller_waits, true);
    uint64_t ticket = push(queue, task, true);
    cairn_status status = finish(queue, ticket, false);
    if (status != CAIRN_OK && atomic_exchange(&queue->caller_waits, false))
        return status;
    cairn_timeline_wait_until(&queue->timeline, ticket, CAIRN_NEVER);
    status = queue->call_status;
    return status == CAIRN_OK ? status : CAIRN_FAIL(status, "%s", queue->call_message);
}

static cairn_status dispatch(cairn_queue *queue, cairn_task *task, int mode) {
    if (mode != 0) {
        push(queue, task, false);
        return CAIRN_OK;
    }
    /* What has just been waited for may have failed, and comes first. */
    cairn_status status =
        task->kind == CAIRN_TASK_OP ? cairn_stream_take_failure(task->stream) : CAIRN_OK;
    if (status == CAIRN_OK && cairn_task_may_pause(task))
        return push_and_wait(queue, task);
    if (status == CAIRN_OK)
        status = run_task(queue, task, false);
    put_by(queue, task);
    return status;
}

static cairn_status add_op(cairn_stream *stream, const cairn_op *op, int mode) {
    cairn_queue *queue = stream->queue;
    cairn_task *task = NULL;
    cairn_block *workspace = NULL;
    CAIRN_TRY(take_task(stream, cairn_task_size(op), mode, &task));
    cairn_task_set_op(task, op);
    cairn_status status = CAIRN_OK;
    if (cairn_pager_is_on())
        status = cairn_task_foresee(task);
    else if (mode != 2)
        status = cairn_task_prepare(task, queue->workspace, true, &workspace);
    if (status == CAIRN_OK)
        status = dispatch(queue, task, mode);
    else
        put_by(queue, task);
    if (workspace)
        cairn_pool_give_back(workspace);
    return status;
}

cairn_status cairn_queue_op(cairn_stream *stream, const cairn_op *op, int mode) {
    int64_t began = cairn_span_begin();
    pthread_mutex_lock(&stream->queue->lock);
    cairn_status status = add_op(stream, op, mode);
    pthread_mutex_unlock(&stream->queue->lock);
    cairn_span_end(began, CAIRN_TRACK_CALLER, op->name);
    return status;
}

/* Errors, damage and buffers that a recording has made are all left to the usual way. */
static bool is_untroubled(const cairn_stream *stream, const cairn_op *op) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_buffer *buffer = op->operands[i].tensor.buffer;
        if (atomic_load(&buffer->poison) || atomic_load(&buffer->made_in))
            return false;
    }
    return atomic_load(&stream->error) == CAIRN_OK && !atomic_load(&stream->waits_for_device) &&
           !cairn_pager_is_on();
}

bool cairn_queue_run_if_short(cairn_stream *stream, const cairn_op *op) {
    cairn_queue *queue = stream->queue;
    int64_t points = cairn_op_short_points(op);
    if (points == 0 || has_tasks(queue) || cairn_stream_is_capturing(stream))
        return false;
    pthread_mutex_lock(&queue->lock);
    int64_t began = cairn_span_begin();
    bool has_run =
        !has_tasks(queue) && is_untroubled(stream, op) && cairn_cpu_run_short(op, points);
    if (has_run)
        cairn_mark_written(op->operands, op->operand_count);
    if (has_run && began) {
        cairn_span_queue = queue->number;
        cairn_span_end(began, CAIRN_TRACK_QUEUE, op->name);
        cairn_span_end(began, CAIRN_TRACK_CALLER, op->name);
    }
    pthread_mutex_unlock(&queue->lock);
    return has_run;
}

static cairn_status add_replay(cairn_stream *stream, cairn_recording *recording,
                               const cairn_binding *bindings, char *workspace, int mode) {
    cairn_task *task = NULL;
    size_t size = sizeof *task + (size_t)recording->parameter_count * sizeof *bindings +
                  (size_t)recording->key_sources.count * sizeof(cairn_random_key);
    CAIRN_TRY(take_task(stream, size, mode, &task));
    task->kind = CAIRN_TASK_REPLAY;
    task->replay.recording = recording;
    task->replay.workspace = workspace;
    task->replay.binding_count = recording->parameter_count;
    for (int i = 0; i < recording->parameter_count; i++) {
        cairn_task_bindings(task)[i] = bindings[i];
        cairn_buffer_hold(bindings[i].buffer);
    }
    cairn_status status = mode == 0 ? cairn_stream_take_failure(stream) : CAIRN_OK;
    if (status == CAIRN_OK && cairn_pager_is_on())
        status = cairn_task_foresee(task);
    if (status == CAIRN_OK)
        status = cairn_take_replay_keys(recording, cairn_task_keys(task));
    if (status != CAIRN_OK) {
        put_by(stream->queue, task);
        return status;
    }
    atomic_fetch_add(&recording->replays, 1);
    return dispatch(stream->queue, task, mode);
}

cairn_status cairn_queue_replay(cairn_stream *stream, cairn_recording *recording,
                                const cairn_binding *bindings, int mode) {
    cairn_queue *queue = stream->queue;
    cairn_block *block = NULL;
    int64_t began = cairn_span_begin();
    pthread_mutex_lock(&queue->lock);
    cairn_status status =
        recording->uses_workspace && recording->memory_size > 0 && !cairn_pager_is_on()
            ? cairn_pool_take(queue->workspace, recording->memory_size, true, &block)
            : CAIRN_OK;
    if (status == CAIRN_OK)
        status = add_replay(stream, recording, bindings, block ? block->data : NULL, mode);
    if (block)
        cairn_pool_give_back(block);
    pthread_mutex_unlock(&queue->lock);
    cairn_span_end(began, CAIRN_TRACK_CALLER, "replay");
    return status;
}

static cairn_status add_marker(cairn_stream *stream, cairn_task marker, int mode) {
    cairn_task *task = NULL;
    pthread_mutex_lock(&stream->queue->lock);
    cairn_status status = take_task(stream, sizeof *task, mode, &task);
    if (status == CAIRN_OK) {
        marker.capacity = task->capacity;
        marker.stream = stream;
        *task = marker;
        if (task->kind == CAIRN_TASK_STAMP)
            atomic_fetch_add(&task->stamp->holds, 1);
        status = dispatch(stream->queue, task, mode);
    }
    pthread_mutex_unlock(&stream->queue->lock);
    return status;
}

cairn_status cairn_queue_wait(cairn_stream *stream, cairn_timeline *timeline, uint64_t ticket,
                              int mode) {
    if (cairn_timeline_reached(timeline, ticket))
        return CAIRN_OK;
    /* Even on the stream's own ring this takes a ticket, so that waiting for the stream covers it.
     */
    return add_marker(stream, (cairn_task){.kind = CAIRN_TASK_WAIT, .wait = {timeline, ticket}},
                      mode);
}

cairn_status cairn_queue_stamp(cairn_stream *stream, cairn_stamp *stamp, int mode) {
    return add_marker(stream, (cairn_task){.kind = CAIRN_TASK_STAMP, .stamp = stamp}, mode);
}
