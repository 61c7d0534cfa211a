/* The threads that share one op's work. The workers of a run are the calling thread, which is
 * worker 0, and the helpers that join it. */
#ifndef CAIRN_CPU_THREAD_POOL_H
#define CAIRN_CPU_THREAD_POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `worker` is below cairn_thread_pool_workers(count), and no two threads have the same one at a
 * time. */
typedef void (*cairn_thread_pool_task)(void *context, int64_t task, int worker);

/* Only before the first run that is shared. The size counts the calling thread. */
void cairn_thread_pool_resize(int threads);
int cairn_thread_pool_size(void);

int cairn_thread_pool_workers(int64_t count);

/* Into how many tasks to cut `units` that take about `nanoseconds` in all on one core. It is 1 when
 * sharing would cost more than it saves. */
int64_t cairn_thread_pool_task_count(int64_t units, double nanoseconds);

/* The first of the units that belong to `task`; task == count gives the end. */
static inline int64_t cairn_task_start(int64_t units, int64_t task, int64_t count) {
    int64_t extra = units % count;
    return units / count * task + (task < extra ? task : extra);
}

/* Runs tasks 0 to count - 1 and waits for them. The caller takes part, and does them all if the
 * pool is busy or late. `count` is below 2^31. */
void cairn_thread_pool_run(int64_t count, cairn_thread_pool_task task, void *context);

/* Makes this thread a helper, unless the pool has all that it may, until `done` returns true or the
 * pool falls idle. */
void cairn_thread_pool_help_until(bool (*done)(void *), void *context);

#endif
