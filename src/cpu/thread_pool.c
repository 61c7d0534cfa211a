#include "cpu/thread_pool.h"

#include "base/arith.h"
#include "base/os.h"
#include "base/settings.h"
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
    TASKS_PER_THREAD = 8,
    /* So many threads are woken by one system call, and poll one cache line. */
    TEAM_SIZE = 8
};

/* The caller takes tasks from the front and helpers from the back, so that with two threads each
 * keeps to its own half of the data, op after op. A helper reads the job only after it has claimed
 * a task, and the job cannot end before that task does. */
static struct {
    _Alignas(CAIRN_CACHE_LINE) _Atomic uint64_t unclaimed; /* back << 32 | front */
    cairn_signal work;
    cairn_thread_pool_task task;
    void *context;
    int workers; /* that the job has tasks for */
    atomic_int next_worker;
    atomic_int helping; /* threads that are helping now; at most pool_size - 1 */

    _Alignas(CAIRN_CACHE_LINE) _Atomic int64_t helped; /* tasks that helpers have finished */
    cairn_signal finished;

    _Alignas(CAIRN_CACHE_LINE) atomic_bool busy;
    bool started;
} pool;

/* The caller's team, which is team 0, watches the pool itself. Worker n of a job calls team n, if
 * there are tasks for it. So a small job disturbs few threads, and the caller wakes only one team.
 */
static struct team {
    _Alignas(CAIRN_CACHE_LINE) atomic_uint calls;
    cairn_signal called;
} teams[CAIRN_MAX_THREADS / TEAM_SIZE];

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

static int64_t front_of(uint64_t unclaimed) {
    return (uint32_t)unclaimed;
}
static int64_t back_of(uint64_t unclaimed) {
    return (int32_t)(unclaimed >> 32);
}
static bool any_left(uint64_t unclaimed) {
    return front_of(unclaimed) < back_of(unclaimed);
}

/* An addition never has to be retried, however many threads contend. One that comes too late moves
 * the ends past each other, which each thread does at most once for a job. */
static bool claim(bool from_front, int64_t *task) {
    uint64_t seen = atomic_fetch_add(&pool.unclaimed, from_front ? 1 : -(UINT64_C(1) << 32));
    *task = from_front ? front_of(seen) : back_of(seen) - 1;
    return any_left(seen);
}

static bool has_tasks(void) {
    return any_left(atomic_load(&pool.unclaimed));
}
static bool may_help(void) {
    return atomic_load(&pool.helping) < pool_size - 1;
}

static bool start_helping(void) {
    if (atomic_fetch_add(&pool.helping, 1) < pool_size - 1)
        return true;
    atomic_fetch_sub(&pool.helping, 1);
    return false;
}

/* This returns only when no task is left. So a thread that starts helping after this one stops
 * finds nothing in the same job, and worker numbers stay below the pool's size. The job lasts until
 * its tasks are reported. */
static void run_tasks(void) {
    int64_t task = 0;
    if (!claim(false, &task))
        return;
    const int worker = atomic_fetch_add(&pool.next_worker, 1);
    if (worker * TEAM_SIZE < pool.workers) {
        atomic_fetch_add(&teams[worker].calls, 1);
        cairn_signal_notify(&teams[worker].called);
    }
    int64_t done = 0;
    do {
        int64_t began = cairn_span_begin();
        pool.task(pool.context, task, worker);
        cairn_span_end(began, CAIRN_TRACK_WORKER, "share of an op");
        done++;
    } while (claim(false, &task));
    atomic_fetch_add(&pool.helped, done);
    cairn_signal_notify(&pool.finished);
}

typedef struct helper {
    struct team *team;
    unsigned calls; /* that it has answered */
} helper;

static bool is_needed(void *context) {
    const helper *self = context;
    if (self->team == teams)
        return has_tasks() && may_help();
    return atomic_load(&self->team->calls) != self->calls;
}

/* A called helper that wakes too late for its job still spins, and so is in time for the next. */
static void *help(void *team) {
    helper self = {team, 0};
    cairn_os_enter_default_float_mode();
    for (;;) {
        cairn_signal_await(team == teams ? &pool.work : &self.team->called, is_needed, &self,
                           HELPER_SPIN_NS);
        self.calls = atomic_load(&self.team->calls);
        if (has_tasks() && start_helping()) {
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
        if (cairn_os_start_thread("cairn-team", help, &teams[i / TEAM_SIZE]) != CAIRN_OK)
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
    pool.workers = cairn_thread_pool_workers(count);
    atomic_store_explicit(&pool.next_worker, 1, memory_order_relaxed);
    atomic_store_explicit(&pool.helped, 0, memory_order_relaxed);
    /* The caller keeps task 0, so that worker numbers go only to threads that have a task. */
    atomic_store(&pool.unclaimed, (uint64_t)count << 32 | 1);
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
