#include "cpu/thread_pool.h"

#include "base/arith.h"
#include "base/os.h"
#include "base/signal.h"
#include "base/spans.h"

enum {
    /* A helper stays awake across the gaps between one model step's ops, and no longer. */
    HELPER_SPIN_NS = 100000,
    /* The leader waits for one task at most, so it rarely has to sleep. */
    LEADER_SPIN_NS = 200000,
    /* Below this, moving a task's data to another core costs as much as running it. */
    LEAST_TASK_NS = 6000,
    /* Enough that a slow or late thread leaves little for the others to wait on. */
    TASKS_PER_THREAD = 8
};

/* The leader takes tasks from the front and helpers from the back, so that with two threads each
 * keeps to its own half of the data, op after op. A helper reads the job only after it has claimed
 * a task, and the job cannot end before that task does. */
static struct {
    _Alignas(CAIRN_CACHE_LINE) _Atomic uint64_t unclaimed; /* front << 32 | back */
    cairn_signal work;
    cairn_thread_pool_task task;
    void *context;
    uint64_t job;
    atomic_int seats_taken;
    atomic_int helping; /* threads with a helper's place; there are team_size - 1 places */

    _Alignas(CAIRN_CACHE_LINE) _Atomic int64_t helped; /* tasks that helpers have finished */
    cairn_signal finished;

    _Alignas(CAIRN_CACHE_LINE) atomic_bool busy;
    bool started;
} team;

static int team_size = 1;

void cairn_thread_pool_resize(int threads) {
    team_size = threads;
}
int cairn_thread_pool_size(void) {
    return team_size;
}
int cairn_thread_pool_workers(int64_t count) {
    return (int)cairn_clamp(count, 1, team_size);
}

int64_t cairn_thread_pool_task_count(int64_t units, double nanoseconds) {
    int64_t most = team_size == 1 ? 1 : cairn_min(units, (int64_t)team_size * TASKS_PER_THREAD);
    double worth = nanoseconds / LEAST_TASK_NS;
    int64_t count = worth < (double)most ? (int64_t)worth : most;
    return cairn_max(count > team_size ? count - count % team_size : count, 1);
}

static bool any_left(uint64_t unclaimed) {
    return unclaimed >> 32 < (uint32_t)unclaimed;
}

static bool claim(bool from_front, int64_t *task) {
    uint64_t seen = atomic_load(&team.unclaimed);
    while (any_left(seen)) {
        uint64_t after = from_front ? seen + (UINT64_C(1) << 32) : seen - 1;
        if (atomic_compare_exchange_weak(&team.unclaimed, &seen, after)) {
            *task = from_front ? (int64_t)(seen >> 32) : (int64_t)(uint32_t)after;
            return true;
        }
    }
    return false;
}

static bool has_tasks(void) {
    return any_left(atomic_load(&team.unclaimed));
}
static bool has_place(void) {
    return atomic_load(&team.helping) < team_size - 1;
}

static bool take_place(void) {
    for (int seen = atomic_load(&team.helping); seen < team_size - 1;)
        if (atomic_compare_exchange_weak(&team.helping, &seen, seen + 1))
            return true;
    return false;
}

/* It returns only when no task is left, so whoever takes the place next cannot need another worker
 * in the same job. */
static void run_tasks(void) {
    uint64_t job = 0;
    int worker = 0;
    for (int64_t task = 0; claim(false, &task);) {
        if (job != team.job)
            worker = atomic_fetch_add(&team.seats_taken, 1);
        job = team.job;
        int64_t began = cairn_span_begin();
        team.task(team.context, task, worker);
        cairn_span_end(began, CAIRN_TRACK_WORKER, "share of an op");
        atomic_fetch_add(&team.helped, 1);
        cairn_signal_notify(&team.finished);
    }
}

static bool is_needed(void *unused) {
    (void)unused;
    return has_tasks() && has_place();
}

static void *help(void *unused) {
    cairn_os_enter_default_float_mode();
    for (;;) {
        cairn_signal_await(&team.work, is_needed, unused, HELPER_SPIN_NS);
        if (take_place()) {
            run_tasks();
            atomic_fetch_sub(&team.helping, 1);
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

void cairn_thread_pool_stand_in(bool (*done)(void *), void *context) {
    visit self = {done, context};
    if (!take_place())
        return;
    uint64_t mode = cairn_os_enter_default_float_mode();
    while (cairn_spin_until(is_needed_or_done, &self, HELPER_SPIN_NS) && !done(context))
        run_tasks();
    cairn_os_restore_float_mode(mode);
    atomic_fetch_sub(&team.helping, 1);
    if (has_tasks())
        cairn_signal_notify(&team.work);
}

/* A helper that cannot start is not missed: the others take its tasks. */
static void start_helpers(void) {
    team.started = true;
    for (int i = 1; i < team_size; i++)
        if (cairn_os_start_thread("cairn-team", help, NULL) != CAIRN_OK)
            return;
}

static bool helpers_are_done(void *expected) {
    return atomic_load(&team.helped) == *(const int64_t *)expected;
}

void cairn_thread_pool_run(int64_t count, cairn_thread_pool_task task, void *context) {
    if (count <= 1 || team_size == 1 || atomic_exchange(&team.busy, true)) {
        for (int64_t index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    if (!team.started)
        start_helpers();
    team.task = task;
    team.context = context;
    team.job++;
    atomic_store_explicit(&team.seats_taken, 1, memory_order_relaxed);
    atomic_store_explicit(&team.helped, 0, memory_order_relaxed);
    /* The leader starts with task 0 in hand, so that every worker is one that has a task. */
    atomic_store(&team.unclaimed, UINT64_C(1) << 32 | (uint64_t)count);
    if (has_place())
        cairn_signal_notify(&team.work);
    int64_t index = 0;
    int64_t others = count;
    do {
        task(context, index, 0);
        others--;
    } while (claim(true, &index));
    cairn_signal_await(&team.finished, helpers_are_done, &others, LEADER_SPIN_NS);
    atomic_store_explicit(&team.busy, false, memory_order_release);
}
