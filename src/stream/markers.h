/* Tasks that compute nothing: a wait for other work, and a time stamp. */
#ifndef CAIRN_STREAM_MARKERS_H
#define CAIRN_STREAM_MARKERS_H

#include "stream/queue.h"

/* When a stream reached a timed event. The event and its task each hold it. */
typedef struct cairn_stamp {
    atomic_int holds;
    int64_t nanoseconds;
} cairn_stamp;

void cairn_stamp_drop(cairn_stamp *stamp);

cairn_status cairn_queue_wait(cairn_queue *queue, cairn_queue_client *client, cairn_point point,
                              int mode);
cairn_status cairn_queue_stamp(cairn_queue *queue, cairn_queue_client *client, cairn_stamp *stamp,
                               int mode);

#endif
