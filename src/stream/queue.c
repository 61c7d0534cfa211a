#include "stream/queue.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/kernel_log.h"
#include "base/os.h"
#include "base/process.h"
#include "base/spans.h"
#include "cpu/cpu.h"
#include "memory/pager/pager.h"

enum {
    /* Longer than the gaps between a Python program's ops, so a busy caller never pays to wake. */
    WORKER_SPIN_NS = 50000,
    /* A caller that finds the ring full sleeps until this many entries are free, not just one. */
    REFILL_ENTRIES = 64,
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
    int device, number;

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
    cairn_task *ring[CAIRN_RING_CAPACITY]; /* ticket t is at index t % CAIRN_RING_CAPACITY */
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
    queue->device = device;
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

bool cairn_queue_is_idle(cairn_queue *queue) {
    return !has_tasks(queue);
}

cairn_pool *cairn_queue_workspace(cairn_queue *queue) {
    return queue->workspace;
}

void cairn_queue_claim_spans(const cairn_queue *queue) {
    cairn_span_queue = queue->number;
}

cairn_kernel_site cairn_queue_site(const cairn_queue *queue) {
    return (cairn_kernel_site){queue->device, queue->number, cairn_correlation()};
}

static cairn_status run_task(cairn_queue *queue, cairn_task *task, bool is_in_ring) {
    const cairn_runner runner = {queue->workspace, is_in_ring ? &queue->timeline : NULL,
                                 is_in_ring && !task->is_in_call};
    int64_t began = cairn_span_begin();
    cairn_queue_claim_spans(queue);
    if (cairn_kernel_log_is_on())
        cairn_running_site = (cairn_kernel_site){queue->device, queue->number, task->correlation};
    cairn_status status = task->type->run(task, &runner);
    cairn_span_end(began, CAIRN_TRACK_QUEUE, task->name);
    return status;
}

static void report(cairn_queue *queue, const cairn_task *task, cairn_status status) {
    if (task->is_in_call && atomic_exchange(&queue->caller_waits, false)) {
        queue->call_status = status;
        snprintf(queue->call_message, sizeof queue->call_message, "%s", cairn_last_error());
    } else if (status != CAIRN_OK) {
        cairn_keep_error(&task->client->errors, status);
    }
}

/* Runs tasks up to `last` or the deadline, unless another thread is running them. */
static void try_running(cairn_queue *queue, uint64_t last, int64_t deadline) {
    if (atomic_exchange(&queue->running, true))
        return;
    uint64_t ticket = atomic_load(&queue->timeline.done) + 1;
    for (; ticket <= last && ticket <= atomic_load(&queue->timeline.issued); ticket++) {
        cairn_task *task = queue->ring[ticket % CAIRN_RING_CAPACITY];
        if (task->awaits.timeline && deadline != CAIRN_NEVER &&
            !cairn_timeline_wait_until(task->awaits.timeline, task->awaits.ticket, deadline))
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

cairn_status cairn_queue_drain_locked(cairn_queue *queue) {
    return finish(queue, atomic_load(&queue->timeline.issued), false);
}

void cairn_queue_lock(cairn_queue *queue) {
    pthread_mutex_lock(&queue->lock);
}

void cairn_queue_unlock(cairn_queue *queue) {
    pthread_mutex_unlock(&queue->lock);
}

static void recycle(cairn_queue *queue, cairn_task *task) {
    task->type->clear(task);
    task->next = queue->spare;
    queue->spare = task;
}

static cairn_status wait_for_entry(cairn_queue *queue, bool runs_here) {
    uint64_t issued = atomic_load_explicit(&queue->timeline.issued, memory_order_relaxed);
    /* Looking at the other thread's progress costs a cache miss, so it is done only when needed. */
    if (!runs_here && queue->spare && issued - queue->recycled < CAIRN_RING_CAPACITY)
        return CAIRN_OK;
    if (runs_here)
        CAIRN_TRY(finish(queue, issued, false));
    else if (issued - atomic_load(&queue->timeline.done) >= CAIRN_RING_CAPACITY &&
             !cairn_timeline_wait_until(&queue->timeline,
                                        issued - CAIRN_RING_CAPACITY + REFILL_ENTRIES,
                                        cairn_os_now_ns() + REFILL_NS))
        CAIRN_TRY(cairn_timeline_wait(&queue->timeline, issued - CAIRN_RING_CAPACITY + 1));
    for (uint64_t done = atomic_load(&queue->timeline.done); queue->recycled < done;)
        recycle(queue, queue->ring[++queue->recycled % CAIRN_RING_CAPACITY]);
    return CAIRN_OK;
}

cairn_status cairn_queue_new_task(cairn_queue *queue, cairn_queue_client *client, size_t size,
                                  int mode, cairn_task **out) {
    if (!queue->has_thread && (mode != 0 || cairn_pager_is_on())) {
        CAIRN_TRY(cairn_os_start_thread("cairn-queue", work, queue));
        queue->has_thread = true;
    }
    CAIRN_TRY(wait_for_entry(queue, mode == 0));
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
    task->client = client;
    task->correlation = cairn_correlation();
    task->awaits.timeline = NULL;
    task->may_pause = false;
    *out = task;
    return CAIRN_OK;
}

static uint64_t push(cairn_queue *queue, cairn_task *task, bool is_in_call) {
    uint64_t ticket = atomic_load_explicit(&queue->timeline.issued, memory_order_relaxed) + 1;
    cairn_queue_client *client = task->client;
    task->is_in_call = is_in_call;
    queued_here++;
    queue->ring[ticket % CAIRN_RING_CAPACITY] = task;
    atomic_store(&queue->timeline.issued, ticket);
    atomic_store_explicit(&client->last_ticket, ticket, memory_order_release);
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

cairn_status cairn_queue_add(cairn_queue *queue, cairn_task *task, int mode, cairn_status status) {
    if (status == CAIRN_OK && mode != 0) {
        push(queue, task, false);
        return CAIRN_OK;
    }
    if (status == CAIRN_OK && task->may_pause)
        return push_and_wait(queue, task);
    if (status == CAIRN_OK)
        status = run_task(queue, task, false);
    recycle(queue, task);
    return status;
}
