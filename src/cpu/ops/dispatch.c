/* Runs a routine once for each point of its grid. Instances are numbered with index[0] counting
 * fastest, and a task is a range of those numbers. The workspace holds the operands' ranges, and
 * then each worker's scratch memory. */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

#include "base/os.h"
#include "base/process.h"
#include "cpu/executor.h"
#include "cpu/thread_pool.h"

enum {
    /* Instances may differ in cost, as causal attention's do, so a long grid is cut finer than the
     * pool would cut it: into tasks this long, which make claiming one negligible. */
    FINE_TASK_NS = 20000,
    MOST_TASKS_PER_THREAD = 64,
    /* A grid that was expected to be short is timed. Cold caches alone never take this long. */
    OVERDUE_NS = 20000
};

#define NO_FAILURE INT64_MAX

typedef struct grid_run {
    const cairn_dispatch_routine *routine;
    cairn_instance common; /* all but the index and the scratch memory */
    char *scratch;
    int64_t first, count, tasks; /* the instances that the pool shares */
    _Atomic int64_t failed;      /* the lowest instance that has */
    pthread_mutex_t lock;        /* over the message, and changes of `failed` */
    char message[CAIRN_MESSAGE_SIZE];
} grid_run;

/* An in-order routine updates memory that instances share with plain loads and stores, and grids on
 * other queues may update the same. */
static pthread_mutex_t in_order_lock = PTHREAD_MUTEX_INITIALIZER;

static int64_t instance_count(const cairn_dispatch_attributes *dispatch) {
    return (int64_t)dispatch->grid[0] * dispatch->grid[1] * dispatch->grid[2];
}

static size_t whole_lines(size_t bytes) {
    return (size_t)cairn_round_up((int64_t)bytes, CAIRN_CACHE_LINE);
}

/* Never 0, so that there is always a workspace. */
static size_t range_bytes(const cairn_dispatch_attributes *dispatch) {
    return whole_lines((size_t)cairn_max(dispatch->routine_operands, 1) * sizeof(cairn_byte_range));
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return 0;
}

static size_t prepare(const cairn_op *op, void *launch) {
    (void)launch;
    const cairn_dispatch_attributes *dispatch = &op->dispatch;
    int workers =
        dispatch->routine.in_order ? 1 : cairn_thread_pool_workers(instance_count(dispatch));
    return range_bytes(dispatch) + (size_t)workers * whole_lines(dispatch->routine.scratch_size);
}

static cairn_byte_range range_of(const cairn_tensor *view) {
    cairn_extent extent = cairn_view_extent(view);
    if (extent.begin == extent.end)
        return (cairn_byte_range){NULL, 0};
    return (cairn_byte_range){view->buffer->data + extent.begin,
                              (size_t)(extent.end - extent.begin)};
}

static bool ranges_meet(cairn_byte_range a, cairn_byte_range b) {
    return (uintptr_t)a.data < (uintptr_t)b.data + b.size &&
           (uintptr_t)b.data < (uintptr_t)a.data + a.size;
}

static bool any_overlap(const cairn_operand *operands, const cairn_byte_range *ranges, int count) {
    for (int i = 0; i < count; i++)
        for (int k = 0; (operands[i].access & CAIRN_WRITE) && k < count; k++)
            if (k != i && ranges_meet(ranges[i], ranges[k]))
                return true;
    return false;
}

static void keep_failure(grid_run *self, int64_t number, const int32_t index[3], const char *why) {
    pthread_mutex_lock(&self->lock);
    if (number < atomic_load(&self->failed)) {
        atomic_store(&self->failed, number);
        snprintf(self->message, sizeof self->message,
                 "instance (%" PRId32 ", %" PRId32 ", %" PRId32 "): %s", index[0], index[1],
                 index[2], why);
    }
    pthread_mutex_unlock(&self->lock);
}

/* Only instances above one that has failed are left out, so the lowest failure is always found. */
static void run_instances(grid_run *self, int64_t begin, int64_t end, int worker) {
    const char *(*function)(const cairn_instance *) = self->routine->function;
    cairn_instance instance = self->common;
    int32_t *index = instance.index;
    const int32_t *grid = instance.grid;
    instance.scratch = self->scratch + (size_t)worker * whole_lines(self->routine->scratch_size);
    index[0] = (int32_t)(begin % grid[0]);
    index[1] = (int32_t)(begin / grid[0] % grid[1]);
    index[2] = (int32_t)(begin / grid[0] / grid[1]);
    cairn_set_in_host_function(true);
    for (int64_t number = begin;
         number < end && number < atomic_load_explicit(&self->failed, memory_order_relaxed);
         number++) {
        const char *failure = function(&instance);
        if (failure)
            keep_failure(self, number, index, failure);
        for (int axis = 0; ++index[axis] == grid[axis] && axis < 2; axis++)
            index[axis] = 0;
    }
    cairn_set_in_host_function(false);
}

static void run_task(void *context, int64_t task, int worker) {
    grid_run *self = context;
    run_instances(self, self->first + cairn_task_start(self->count, task, self->tasks),
                  self->first + cairn_task_start(self->count, task + 1, self->tasks), worker);
}

static int64_t task_count(int64_t instances, double nanoseconds_each) {
    double total = (double)instances * nanoseconds_each;
    int64_t usual = cairn_thread_pool_task_count(instances, total);
    int64_t most = cairn_min(instances, (int64_t)cairn_thread_pool_size() * MOST_TASKS_PER_THREAD);
    double fine = total / FINE_TASK_NS;
    return cairn_max(usual, fine < (double)most ? (int64_t)fine : most);
}

/* A routine's cost may depend on its data, so its estimate may be far too low. This runs growing
 * batches on this thread, and stops once their times say that the rest is worth sharing. */
static void run_while_short(grid_run *self) {
    int64_t began = cairn_os_now_ns();
    while (self->count > 0 && self->tasks == 1) {
        int64_t batch = cairn_min(3 * self->first + 1, self->count);
        run_instances(self, self->first, self->first + batch, 0);
        self->first += batch;
        self->count -= batch;
        int64_t spent = self->count > 1 ? cairn_os_now_ns() - began : 0;
        if (spent >= OVERDUE_NS)
            self->tasks = task_count(self->count, (double)spent / (double)self->first);
    }
}

static void run_grid(grid_run *self) {
    if (self->routine->in_order) {
        pthread_mutex_lock(&in_order_lock);
        run_instances(self, 0, self->count, 0);
        pthread_mutex_unlock(&in_order_lock);
    } else if (cairn_thread_pool_workers(self->count) == 1) {
        run_instances(self, 0, self->count, 0);
    } else {
        self->tasks = task_count(self->count, self->routine->nanoseconds);
        run_while_short(self);
        if (self->count > 0)
            cairn_thread_pool_run(self->tasks, run_task, self);
    }
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    (void)launch;
    const cairn_dispatch_attributes *dispatch = &op->dispatch;
    cairn_byte_range *ranges = workspace;
    for (int i = 0; i < dispatch->routine_operands; i++)
        ranges[i] = range_of(cairn_op_tensor(op, i));
    grid_run self = {.routine = &dispatch->routine,
                     .common = {.grid = {dispatch->grid[0], dispatch->grid[1], dispatch->grid[2]},
                                .operands = op->operands,
                                .ranges = ranges,
                                .scalars = dispatch->scalar_count > 0 ? dispatch->scalars : NULL,
                                .context = dispatch->routine.context,
                                .operand_count = dispatch->routine_operands,
                                .scalar_count = dispatch->scalar_count,
                                .operands_overlap =
                                    any_overlap(op->operands, ranges, dispatch->routine_operands)},
                     .scratch = (char *)workspace + range_bytes(dispatch),
                     .count = instance_count(dispatch),
                     .failed = NO_FAILURE,
                     .lock = PTHREAD_MUTEX_INITIALIZER};
    run_grid(&self);
    pthread_mutex_destroy(&self.lock);
    if (self.failed == NO_FAILURE)
        return CAIRN_OK;
    return CAIRN_FAIL(CAIRN_HOST_CALL_FAILED, "%s, %s", op->name, self.message);
}

const cairn_executor cairn_dispatch_executor = {
    .launch_size = launch_size, .prepare = prepare, .run = run};
