/* A task is one entry of a queue: an op with all that it needs, a replay, a wait, or a time stamp.
 */
#ifndef CAIRN_STREAM_TASK_H
#define CAIRN_STREAM_TASK_H

#include "cairn/graph.h"
#include "stream/stream.h"

/* When a stream reached a timed event. The event and its task each hold it. */
typedef struct cairn_stamp {
    atomic_int holds;
    int64_t nanoseconds;
} cairn_stamp;

void cairn_stamp_drop(cairn_stamp *stamp);

typedef enum cairn_task_kind {
    CAIRN_TASK_OP,
    CAIRN_TASK_REPLAY,
    CAIRN_TASK_WAIT,
    CAIRN_TASK_STAMP
} cairn_task_kind;

typedef struct cairn_task {
    size_t capacity;         /* bytes, with this header */
    struct cairn_task *next; /* among a queue's spare tasks */
    cairn_task_kind kind;
    bool is_in_call; /* it is in the ring, but its call waits for it, as in mode 0 */
    cairn_stream *stream;
    struct cairn_access_plan *access_plan; /* NULL unless the pager is on, and it has yet to run */
    union {
        cairn_point wait;
        cairn_stamp *stamp;
        struct {
            struct cairn_recording *recording;
            char *workspace;
            int binding_count; /* the bindings follow this header, and the keys follow them */
        } replay;
        struct {
            bool prepared;
            void *workspace;
            cairn_op op; /* its operands follow this header, and its launch follows them */
        };
    };
} cairn_task;

static inline cairn_binding *cairn_task_bindings(cairn_task *task) {
    return (cairn_binding *)(task + 1);
}

static inline cairn_random_key *cairn_task_keys(cairn_task *task) {
    return (cairn_random_key *)(cairn_task_bindings(task) + task->replay.binding_count);
}

size_t cairn_task_size(const cairn_op *op);

/* Copies the op, and holds its buffers' identities. */
void cairn_task_set_op(cairn_task *task, const cairn_op *op);

/* Chooses the kernel and its tiling, and takes its workspace, if it needs any, from `pool`. The
 * caller gives *block back once the task is queued or has run: the pool serves only this queue, and
 * its ops run one at a time. */
cairn_status cairn_task_prepare(cairn_task *task, cairn_pool *pool, bool may_wait,
                                cairn_block **block);

/* Takes the place of preparing while the pager is on. An op that cannot fit the budget fails here.
 */
cairn_status cairn_task_foresee(cairn_task *task);

/* Whether a store's failure could leave the task half done, even inside its own call. It must then
 * run on the queue's thread, so that it can pause while its caller goes on. */
bool cairn_task_may_pause(const cairn_task *task);

typedef struct cairn_runner {
    cairn_pool *workspace;
    cairn_timeline *timeline; /* the queue's, unless the task runs on a caller's thread */
    bool was_queued; /* otherwise its call has not returned, and nothing counts on it yet */
} cairn_runner;

/* Prepares the op if that is still to do. Its outputs end up valid or marked invalid. */
cairn_status cairn_task_run(cairn_task *task, const cairn_runner *runner);

/* Lets go of what the task holds. */
void cairn_task_clear(cairn_task *task);

#endif
