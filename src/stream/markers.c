#include "stream/markers.h"

#include <stdlib.h>

#include "base/os.h"

typedef struct marker {
    cairn_task task;
    cairn_stamp *stamp; /* NULL for a wait */
} marker;

void cairn_stamp_drop(cairn_stamp *stamp) {
    if (stamp && atomic_fetch_sub(&stamp->holds, 1) == 1)
        free(stamp);
}

static cairn_status run_wait(cairn_task *task, const cairn_runner *runner) {
    cairn_point point = task->awaits;
    if (!runner->timeline)
        return cairn_timeline_wait(point.timeline, point.ticket);
    while (!cairn_timeline_wait_until(point.timeline, point.ticket, cairn_next_pause_check()))
        cairn_timeline_share_pause(runner->timeline, point.timeline);
    cairn_timeline_resume(runner->timeline);
    return CAIRN_OK;
}

static cairn_status run_stamp(cairn_task *task, const cairn_runner *runner) {
    (void)runner;
    ((marker *)task)->stamp->nanoseconds = cairn_os_now_ns();
    return CAIRN_OK;
}

static void clear(cairn_task *task) {
    cairn_stamp_drop(((marker *)task)->stamp);
}

static cairn_status add_marker(cairn_queue *queue, cairn_queue_client *client, cairn_point point,
                               cairn_stamp *stamp, int mode) {
    static const cairn_task_type waiting = {run_wait, clear};
    static const cairn_task_type stamping = {run_stamp, clear};
    cairn_task *task = NULL;
    cairn_queue_lock(queue);
    cairn_status status = cairn_queue_new_task(queue, client, sizeof(marker), mode, &task);
    if (status == CAIRN_OK) {
        task->type = stamp ? &stamping : &waiting;
        task->name = stamp ? "event" : "wait";
        task->awaits = point;
        ((marker *)task)->stamp = stamp;
        if (stamp)
            atomic_fetch_add(&stamp->holds, 1);
        status = cairn_queue_add(queue, task, mode, CAIRN_OK);
    }
    cairn_queue_unlock(queue);
    return status;
}

/* A point on this same queue needs no waiting. It still gets a task, so that a later wait for the
 * stream covers that point too. */
cairn_status cairn_queue_wait(cairn_queue *queue, cairn_queue_client *client, cairn_point point,
                              int mode) {
    return cairn_timeline_reached(point.timeline, point.ticket)
               ? CAIRN_OK
               : add_marker(queue, client, point, NULL, mode);
}

cairn_status cairn_queue_stamp(cairn_queue *queue, cairn_queue_client *client, cairn_stamp *stamp,
                               int mode) {
    return add_marker(queue, client, (cairn_point){0}, stamp, mode);
}
