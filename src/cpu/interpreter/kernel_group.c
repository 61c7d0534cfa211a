#include "cpu/interpreter/kernel_group.h"

#include "cpu/interpreter/blocking.h"
#include "cpu/interpreter/interpreter.h"
#include "cpu/thread_pool.h"

/* The fixed cost of starting a kernel, however small it is. */
enum { KERNEL_START_NS = 200 };

/* The tasks of all the kernels, in order, are divided into shares of equal estimated cost. */
typedef struct group {
    const cairn_job *first, *end;
    int64_t cost, shares;
    _Atomic(const cairn_failure *) failure;
} group;

static int64_t task_cost(const cairn_job *job) {
    const cairn_blocking *blocking = job->launch;
    return (int64_t)blocking->nanoseconds / blocking->tasks + KERNEL_START_NS;
}

/* A kernel with split rows needs a barrier after each sweep, so it runs by itself. */
static int64_t shared_tasks(const cairn_job *job) {
    const cairn_blocking *blocking = job->launch;
    return job->skipped || blocking->split ? 0 : blocking->tasks;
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
