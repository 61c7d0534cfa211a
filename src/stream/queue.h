/* The task queue: a ring of tasks, and a thread that runs them in order. */
#ifndef CAIRN_STREAM_QUEUE_H
#define CAIRN_STREAM_QUEUE_H

#include "cairn/private_profile.h"
#include "stream/task.h"

enum { CAIRN_RING_CAPACITY = 4096 };

/* Never freed. Its thread starts with the first task that is queued. */
typedef struct cairn_queue cairn_queue;

cairn_status cairn_queue_create(int device, cairn_queue **out);
cairn_timeline *cairn_queue_timeline(cairn_queue *queue);

/* Adding a task takes three steps, all under the queue's lock, which callers take in turn. */
void cairn_queue_lock(cairn_queue *queue);
void cairn_queue_unlock(cairn_queue *queue);

/* 1. Waits for a free entry in the ring, or in queue mode 0 for all earlier tasks. */
cairn_status cairn_queue_new_task(cairn_queue *queue, cairn_queue_client *client, size_t size,
                                  int mode, cairn_task **out);

/* 2. Takes any workspace that the task needs. The caller gives the block back as soon as the task
 * has been added: the pool serves only this queue, whose tasks run one at a time. */
cairn_pool *cairn_queue_workspace(cairn_queue *queue);

/* 3. Adds the task, or in mode 0 runs it. If `status` is a failure, it drops the task instead. */
cairn_status cairn_queue_add(cairn_queue *queue, cairn_task *task, int mode, cairn_status status);

/* Makes this thread's spans those of the queue, for work that it runs in the queue's place. */
void cairn_queue_claim_spans(const cairn_queue *queue);

/* For a kernel that this thread launches, and runs in the queue's place. */
cairn_kernel_site cairn_queue_site(const cairn_queue *queue);

bool cairn_queue_is_idle(cairn_queue *queue);

/* Waits until the task with this ticket has run. If the queue's thread has not started on the
 * tasks, this one runs them, which saves two wake-ups; otherwise it helps with them. It fails only
 * by a pause, or by this thread's interrupt check, so the caller holds no lock. */
cairn_status cairn_queue_finish(cairn_queue *queue, uint64_t ticket);

/* The same, for all its tasks so far. */
cairn_status cairn_queue_drain(cairn_queue *queue);

/* The same under the queue's lock, with no interrupt check. */
cairn_status cairn_queue_drain_locked(cairn_queue *queue);

/* Fails while its work is paused, so that a caller who polls hears of it too. */
cairn_status cairn_queue_check_pause(cairn_queue *queue);

#endif
