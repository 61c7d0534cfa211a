/* The task queue: a ring of tasks, and a thread that runs them in order. */
#ifndef CAIRN_STREAM_QUEUE_H
#define CAIRN_STREAM_QUEUE_H

#include "stream/task.h"

enum { CAIRN_RING_SLOTS = 4096 };

/* Never freed. Its thread starts with the first task that is queued. */
typedef struct cairn_queue cairn_queue;

cairn_status cairn_queue_create(int device, cairn_queue **out);
cairn_timeline *cairn_queue_timeline(cairn_queue *queue);

/* These add to the stream's queue, as queue mode `mode` does. In mode 0 they wait for the earlier
 * tasks and run the new one here. */
cairn_status cairn_queue_op(cairn_stream *stream, const cairn_op *op, int mode);
cairn_status cairn_queue_replay(cairn_stream *stream, struct cairn_recording *recording,
                                const cairn_binding *bindings, int mode);
cairn_status cairn_queue_wait(cairn_stream *stream, cairn_timeline *timeline, uint64_t ticket,
                              int mode);
cairn_status cairn_queue_stamp(cairn_stream *stream, cairn_stamp *stamp, int mode);

/* Runs the op here if it is short, the queue is idle and all is well. False leaves it to be queued.
 */
bool cairn_queue_run_if_short(cairn_stream *stream, const cairn_op *op);

/* Waits until the task with this ticket has run. If the queue's thread has not started on the
 * tasks, this one runs them, which saves two wake-ups; otherwise it helps with them. It fails only
 * by a pause, or by this thread's interrupt check, so the caller holds no lock. */
cairn_status cairn_queue_finish(cairn_queue *queue, uint64_t ticket);

/* The same, for all its tasks so far. */
cairn_status cairn_queue_drain(cairn_queue *queue);

/* Fails while its work is paused, so that a caller who polls hears of it too. */
cairn_status cairn_queue_check_pause(cairn_queue *queue);

/* Between these, the queue is empty and takes no task. If its work is paused the first fails,
 * and the second must still follow. */
cairn_status cairn_queue_rest(cairn_queue *queue);
void cairn_queue_resume(cairn_queue *queue);

#endif
