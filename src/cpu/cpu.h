/* Running ops on this CPU. Each call runs to its end, with the thread pool's help if that is free.
 * Workspace is aligned to a cache line. */
#ifndef CAIRN_CPU_CPU_H
#define CAIRN_CPU_CPU_H

#include "cpu/executor.h"
#include "ir/timeline.h"

/* The size of cairn_job.launch for a valid op. */
size_t cairn_cpu_launch_size(const cairn_op *op);

/* Fills in the launch that the job points to, and the size of its workspace. */
void cairn_cpu_prepare(cairn_job *job);

/* Runs the jobs that are not skipped, as one launch. Several are either a matmul and its epilogue,
 * or independent kernels. */
cairn_status cairn_cpu_run(const cairn_job *jobs, int count, void *workspace);

static inline void cairn_prefetch_bytes(const void *start, size_t size) {
    for (size_t done = 0; done < size; done += CAIRN_CACHE_LINE) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the lines may end outside the object
        __builtin_prefetch((const void *)((uintptr_t)start + done));
    }
}

/* Prefetches what a job points to: its operands and its launch, but not the tensors. */
void cairn_cpu_prefetch(const cairn_job *job);

/* Prepares and runs an op, and leaves it out of the runtime's counts. */
cairn_status cairn_cpu_run_uncounted(const cairn_op *op);

/* These are the executor's functions of the same names. */
void cairn_cpu_fix_order(cairn_op *op, cairn_iteration_space *space);
void cairn_cpu_prepare_tile(cairn_job *tile, const cairn_job *whole);
int cairn_cpu_divide(const cairn_op *op, uint32_t left_out[CAIRN_MAX_PARTS]);
void cairn_cpu_plan_split(const cairn_job *job, cairn_split *out);
cairn_status cairn_cpu_run_split(const cairn_job *job, cairn_split_range range, void *partials,
                                 void *workspace);
cairn_status cairn_cpu_find_pages(const cairn_job *job, int64_t base, atomic_bool *picked);
void cairn_cpu_run_window(const cairn_job *job, cairn_extent window);
size_t cairn_cpu_fit_workspace(const cairn_op *op, size_t bytes);
cairn_status cairn_cpu_plan_step(const cairn_op *op, cairn_steps *steps);
void cairn_cpu_run_step(const cairn_op *op, cairn_steps *steps);

/* Lets a thread that is about to wait for `point` work on the ops that are running. It already has
 * a core, whereas a pool thread that wakes up may not get one for milliseconds. May return
 * early. */
void cairn_cpu_help_until(cairn_point point, int64_t deadline);

#endif
