#include "cpu/interpreter/kernel_group.h"

#include "cpu/interpreter/interpreter.h"
#include "cpu/interpreter/tiling.h"
#include "cpu/thread_pool.h"

/* What starting on a kernel costs, however small it is. */
enum { KERNEL_START_NS = 200 };

/* The kernels' tasks are laid end to end by cost, and that line is cut into equal shares. */
typedef struct group {
    const cairn_job *first, *end;
    int64_t cost, shares;
    _Atomic(const cairn_failure *) failure;
} group;

static int64_t task_cost(const cairn_job *job) {
    const cairn_tiling *tiling = job->launch;
    return (int64_t)tiling->nanoseconds / tiling->tasks + KERNEL_START_NS;
}

/* A kernel whose threads share rows must wait for them after each pass, so it runs by itself. */
static int64_t shared_tasks(const cairn_job *job) {
    const cairn_tiling *tiling = job->launch;
    return job->skipped || tiling->split ? 0 : tiling->tasks;
}

static void run_share(void *context, int64_t share, int worker) {
    (void)worker;
    group *self = context;
    int64_t begin = cairn_task_start(self->cost, share, self->shares);
    int64_t end = cairn_task_start(self->cost, share + 1, self->shares);
    int64_t at = 0;
    for (const cairn_job *job = self->first; job < self->end && at < end; job++) {
        int64_t cost = task_cost(job);
        for (int64_t task = 0; task < shared_tasks(job); task++, at += cost) {
            bool is_mine = at + cost / 2 >= begin && at + cost / 2 < end;
            const cairn_failure *failure =
                is_mine ? cairn_kernel_run_task(&job->op, job->launch, task) : NULL;
            if (failure)
                atomic_store(&self->failure, failure);
        }
    }
}

cairn_status cairn_run_kernel_group(const cairn_job *jobs, int count, void *workspace) {
    group self = {.first = jobs, .end = jobs + count};
    int64_t tasks = 0;
    for (const cairn_job *job = jobs; job < self.end; job++) {
        tasks += shared_tasks(job);
        self.cost += shared_tasks(job) * task_cost(job);
        if (!job->skipped && shared_tasks(job) == 0)
            CAIRN_TRY(cairn_kernel_executor.run(&job->op, job->launch, workspace));
    }
    self.shares = cairn_thread_pool_task_count(tasks, (double)self.cost);
    cairn_thread_pool_run(self.shares, run_share, &self);
    return cairn_status_of_failure(&jobs->op, atomic_load(&self.failure));
}
