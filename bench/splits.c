/* Makes the library that splits.py loads: Cairn, with its launches and its thread pool wrapped by
 * the linker. A launch is prepared again for any number of threads. One thread then runs its tasks
 * in turn, and notes the CPU time of each, so the machine's own cores do not matter. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/arith.h"
#include "base/os.h"
#include "cpu/cpu.h"
#include "cpu/thread_pool.h"

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker chooses these names
cairn_status __real_cairn_cpu_run(const cairn_job *jobs, int count, void *workspace);
cairn_status __wrap_cairn_cpu_run(const cairn_job *jobs, int count, void *workspace);
void __wrap_cairn_thread_pool_run(int64_t count, cairn_thread_pool_task task, void *context);
// NOLINTEND(*-reserved-identifier,cert-dcl*)

/* Until the next call, writes a line of JSON for each launch. NULL stops it. False on failure. */
CAIRN_API bool cairn_record_splits(const char *path, int threads);

enum { MOST_TIMES = 1 << 20, END_OF_RUN = -1 };

static FILE *file;
static int thread_count;
static int64_t clock_cost;
static char *own_workspace;
static size_t own_workspace_size;

static struct {
    bool is_open;
    int64_t last, serial, count;
    int64_t times[MOST_TIMES];
} launch;

/* The thread's nanoseconds since the last call. */
static int64_t lap(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    const int64_t before = launch.last;
    launch.last = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    return cairn_max(launch.last - before - clock_cost, 0);
}

bool cairn_record_splits(const char *path, int threads) {
    const bool is_written = !file || fclose(file) == 0;
    file = path ? fopen(path, "w") : NULL;
    thread_count = threads;
    int64_t least = INT64_MAX;
    clock_cost = 0;
    for (int i = 0; i < 100; i++)
        least = cairn_min(least, lap());
    clock_cost = least;
    return is_written && (file || !path);
}

void __wrap_cairn_thread_pool_run(int64_t count, cairn_thread_pool_task task, void *context) {
    const bool is_timed = launch.is_open && count > 0 && launch.count + count < MOST_TIMES;
    if (is_timed)
        launch.serial += lap();
    for (int64_t i = 0; i < count; i++) {
        task(context, i, 0);
        if (is_timed)
            launch.times[launch.count++] = lap();
    }
    if (is_timed)
        launch.times[launch.count++] = END_OF_RUN;
}

static void write_launch(const cairn_op *op, size_t workspace) {
    fprintf(file, "[\"%s\", [", op->name);
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        fputs(i ? ", [" : "[", file);
        for (int axis = 0; cairn_op_has(op, i) && axis < view->rank; axis++)
            fprintf(file, "%s%" PRId64, axis ? ", " : "", view->shape[axis]);
        fputs("]", file);
    }
    fprintf(file, "], %zu, [[%" PRId64 "]", workspace, launch.serial);
    for (int64_t i = 0; i < launch.count; i++) {
        if (launch.times[i] == END_OF_RUN)
            fputs("]", file);
        else
            fprintf(file, "%s%" PRId64, i && launch.times[i - 1] != END_OF_RUN ? ", " : ", [",
                    launch.times[i]);
    }
    fputs("]]\n", file);
}

static cairn_status run_timed(const cairn_job *jobs, int count, size_t workspace) {
    if (workspace >= own_workspace_size) {
        const size_t size = (size_t)cairn_round_up((int64_t)workspace + 1, CAIRN_CACHE_LINE);
        char *larger = aligned_alloc(CAIRN_CACHE_LINE, size);
        if (!larger)
            return CAIRN_NO_HEAP("a workspace");
        free(own_workspace);
        own_workspace = memset(larger, 0, size);
        own_workspace_size = size;
    }
    launch.is_open = true;
    launch.serial = launch.count = 0;
    lap();
    const cairn_status status = __real_cairn_cpu_run(jobs, count, own_workspace);
    launch.serial += lap();
    launch.is_open = false;
    write_launch(&jobs->op, workspace);
    return status;
}

/* A job is prepared as a tile of itself, which keeps its generated code. */
cairn_status __wrap_cairn_cpu_run(const cairn_job *jobs, int count, void *workspace) {
    if (!file || cairn_op_is(&jobs->op, CAIRN_IS_HOST_CODE))
        return __real_cairn_cpu_run(jobs, count, workspace);
    cairn_job *copies = calloc((size_t)count, sizeof *copies);
    int prepared = 0;
    size_t most = 0;
    cairn_thread_pool_resize(thread_count);
    for (; copies && prepared < count; prepared++) {
        cairn_job *own = &copies[prepared];
        *own = jobs[prepared];
        own->launch = malloc(cairn_cpu_launch_size(&own->op) + 1);
        if (!own->launch)
            break;
        cairn_cpu_prepare_tile(own, &jobs[prepared]);
        most = own->workspace > most ? own->workspace : most;
    }
    const cairn_status status =
        copies && prepared == count ? run_timed(copies, count, most) : CAIRN_NO_HEAP("a launch");
    cairn_thread_pool_resize(1);
    while (prepared > 0)
        free(copies[--prepared].launch);
    free(copies);
    return status;
}
