/* A task is one entry of a queue, such as an op or a replay. Each type extends this header. */
#ifndef CAIRN_STREAM_TASK_H
#define CAIRN_STREAM_TASK_H

#include "memory/allocator.h"
#include "stream/error_slot.h"

/* What a queue knows of a stream. */
typedef struct cairn_queue_client {
    cairn_error_slot errors;
    _Atomic uint64_t last_ticket; /* on the queue's timeline */
} cairn_queue_client;

/* Where and how a task is being run. */
typedef struct cairn_runner {
    cairn_pool *workspace;
    cairn_timeline *timeline; /* the queue's, unless the task runs inside its call */
    bool was_queued; /* otherwise its call has not returned, and nothing counts on it yet */
} cairn_runner;

typedef struct cairn_task cairn_task;

typedef struct cairn_task_type {
    cairn_status (*run)(cairn_task *task, const cairn_runner *runner);
    void (*clear)(cairn_task *task); /* lets go of what it holds, whether it has run or not */
} cairn_task_type;

struct cairn_task {
    size_t capacity;  /* bytes, with this header */
    cairn_task *next; /* among a queue's spare tasks */
    cairn_queue_client *client;
    uint64_t correlation; /* for the log of kernels */
    bool is_in_call;      /* it is in the ring, but its call waits for it, as in mode 0 */

    /* Whoever adds the task sets these. */
    const cairn_task_type *type;
    const char *name;
    cairn_point awaits; /* work that must be done first, if it has a timeline */
    /* A store's failure could leave it half done, even inside its own call. It then runs on the
     * queue's thread, so that it can pause while its caller goes on. */
    bool may_pause;
};

#endif
