#include "cpu/thread_pool.h"

#include "base/arith.h"
#include "base/os.h"
#include "base/signal.h"
#include "base/spans.h"

enum {
    /* A helper stays awake across the gaps between one model step's ops, and no longer. */
    HELPER_SPIN_NS = 100000,
    /* The caller waits for one task at most, so it rarely has to sleep. */
    CALLER_SPIN_NS = 200000,
    /* Below this, moving a task's data to another core costs as much as running it. */
    LEAST_TASK_NS = 6000,
    /* Enough that a slow or late thread leaves little for the others to wait on. */
    TASKS_PER_THREAD = 8
};

/* The caller takes tasks from the front and helpers from the back, so that with two threads each
 * keeps to its own half of the data, op after op. A helper reads the job only after it has claimed
 * a task, and the job cannot end before that task does. */
static struct {
    _Alignas(CAIRN_CACHE_LINE) _Atomic uint64_t unclaimed; /* front << 32 | back */
    cairn_signal work;
    cairn_thread_pool_task task;
    void *context;
    uint64_t job;
    atomic_int next_worker;
    atomic_int helping; /* threads that are helping now; at most pool_size - 1 */

    _Alignas(CAIRN_CACHE_LINE) _Atomic int64_t helped; /* tasks that helpers have finished */
    cairn_signal finished;

    _Alignas(CAIRN_CACHE_LINE) atomic_bool busy;
    bool started;
} pool;

static int pool_size = 1;

void cairn_thread_pool_resize(int threads) {
    pool_size = threads;
}
int cairn_thread_pool_size(void) {
    return pool_size;
}
int cairn_thread_pool_workers(int64_t count) {
    return (int)cairn_clamp(count, 1, pool_size);
}

int64_t cairn_thread_pool_task_count(int64_t units, double nanoseconds) {
    int64_t most = pool_size == 1 ? 1 : cairn_min(units, (int64_t)pool_size * TASKS_PER_THREAD);
    double worth = nanoseconds / LEAST_TASK_NS;
    int64_t count = worth < (double)most ? (int64_t)worth : most;
    return cairn_max(count > pool_size ? count - count % pool_size : count, 1);
}

static bool any_left(uint64_t unclaimed) {
    return unclaimed >> 32 < (uint32_t)unclaimed;
}

static bool claim(bool from_front, int64_t *task) {
    uint64_t seen = atomic_load(&pool.unclaimed);
    while (any_left(seen)) {
        uint64_t after = from_front ? seen + (UINT64_C(1) << 32) : seen - 1;
        if (atomic_compare_exchange_weak(&pool.unclaimed, &seen, after)) {
            *task = from_front ? (int64_t)(seen >> 32) : (int64_t)(uint32_t)after;
            return true;
        }
    }
    return false;
}

static bool has_tasks(void) {
    return any_left(atomic_load(&pool.unclaimed));
}
static bool may_help(void) {
    return atomic_load(&pool.helping) < pool_size - 1;
}

static bool start_helping(void) {
    for (int seen = atomic_load(&pool.helping); seen < pool_size - 1;)
        if (atomic_compare_exchange_weak(&pool.helping, &seen, seen + 1))
            return true;
    return false;
}

/* This returns only when no task is left. So a thread that starts helping after this one stops
 * finds nothing in the same job, and worker numbers stay below the pool's size. */
static void run_tasks(void) {
    uint64_t job = 0;
    int worker = 0;
    for (int64_t task = 0; claim(false, &task);) {
        if (job != pool.job)
            worker = atomic_fetch_add(&pool.next_worker, 1);
        job = pool.job;
        int64_t began = cairn_span_begin();
        pool.task(pool.context, task, worker);
        cairn_span_end(began, CAIRN_TRACK_WORKER, "share of an op");
        atomic_fetch_add(&pool.helped, 1);
        cairn_signal_notify(&pool.finished);
    }
}

static bool is_needed(void *unused) {
    (void)unused;
    return has_tasks() && may_help();
}

static void *help(void *unused) {
    cairn_os_enter_default_float_mode();
    for (;;) {
        cairn_signal_await(&pool.work, is_needed, unused, HELPER_SPIN_NS);
        if (start_helping()) {
            run_tasks();
            atomic_fetch_sub(&pool.helping, 1);
        }
    }
    return NULL;
}

typedef struct visit {
    bool (*done)(void *);
    void *context;
} visit;

static bool is_needed_or_done(void *context) {
    const visit *self = context;
    return has_tasks() || self->done(self->context);
}

void cairn_thread_pool_help_until(bool (*done)(void *), void *context) {
    visit self = {done, context};
    if (!start_helping())
        return;
    uint64_t mode = cairn_os_enter_default_float_mode();
    while (cairn_spin_until(is_needed_or_done, &self, HELPER_SPIN_NS) && !done(context))
        run_tasks();
    cairn_os_restore_float_mode(mode);
    atomic_fetch_sub(&pool.helping, 1);
    if (has_tasks())
        cairn_signal_notify(&pool.work);
}

/* A helper that cannot start is not missed: the others take its tasks. */
static void start_helpers(void) {
    pool.started = true;
    for (int i = 1; i < pool_size; i++)
        if (cairn_os_start_thread("cairn-team", help, NULL) != CAIRN_OK)
            return;
}

static bool helpers_are_done(void *expected) {
    return atomic_load(&pool.helped) == *(const int64_t *)expected;
}

void cairn_thread_pool_run(int64_t count, cairn_thread_pool_task task, void *context) {
    if (count <= 1 || pool_size == 1 || atomic_exchange(&pool.busy, true)) {
        for (int64_t index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    if (!pool.started)
        start_helpers();
    pool.task = task;
    pool.context = context;
    pool.job++;
    atomic_store_explicit(&pool.next_worker, 1, memory_order_relaxed);
    atomic_store_explicit(&pool.helped, 0, memory_order_relaxed);
    /* The caller keeps task 0, so that worker numbers go only to threads that have a task. */
    atomic_store(&pool.unclaimed, UINT64_C(1) << 32 | (uint64_t)count);
    if (may_help())
        cairn_signal_notify(&pool.work);
    int64_t index = 0;
    int64_t others = count;
    do {
        task(context, index, 0);
        others--;
    } while (claim(true, &index));
    cairn_signal_await(&pool.finished, helpers_are_done, &others, CALLER_SPIN_NS);
    atomic_store_explicit(&pool.busy, false, memory_order_release);
}
