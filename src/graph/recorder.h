/* While a stream is being recorded, its ops are added to a capture's trace, and do not run. */
#ifndef CAIRN_GRAPH_RECORDER_H
#define CAIRN_GRAPH_RECORDER_H

#include "base/table.h"
#include "cairn/graph.h"
#include "graph/capture.h"
#include "stream/stream.h"

enum { CAIRN_MAX_RECORDED_STREAMS = 64 };

/* A vector clock: how much of each member stream's recorded work is known to come first. */
typedef struct cairn_clock {
    uint32_t ticks[CAIRN_MAX_RECORDED_STREAMS];
} cairn_clock;

/* It lasts only while the capture is open. The captures' lock guards it. */
typedef struct cairn_recorder {
    cairn_pool *pool; /* of the buffers that are allocated meanwhile */
    cairn_capture_mode mode;
    pthread_t thread;
    cairn_table slots_by_buffer;
    cairn_list entries;               /* of that table */
    const cairn_stream *group_stream; /* NULL unless a task group is open */
    int member_count; /* the first is the stream that it began on; a thread's trace has none */
    cairn_stream *members[CAIRN_MAX_RECORDED_STREAMS];
    cairn_clock clocks[CAIRN_MAX_RECORDED_STREAMS];
} cairn_recorder;

/* With no stream, it records all that this thread launches. After a failure *out may be set, and
 * is then to be destroyed. */
cairn_status cairn_recording_open(cairn_stream *stream, cairn_pool *pool, cairn_capture_mode mode,
                                  cairn_capture **out);

/* Lets the streams go, even if it fails because one of them was not joined. */
cairn_status cairn_recording_close(cairn_capture *capture, cairn_buffer *const *parameters,
                                   int count);

/* Ends the recording, if the capture still has one, and leaves the trace unfinished. */
void cairn_recording_abandon(cairn_capture *capture);

/* The capture that records this thread or else the stream, with the captures' lock held; or NULL,
 * without it. */
cairn_capture *cairn_recording_lock(cairn_stream *stream);

/* These three need the lock. */
cairn_status cairn_recording_add(cairn_capture *capture, cairn_stream *stream, const cairn_op *op,
                                 cairn_generator *generator);
cairn_clock *cairn_recording_clock(cairn_capture *capture, const cairn_stream *stream);

/* Makes the stream a member if it is none yet, and puts its later work after `clock`'s. */
cairn_status cairn_recording_join(cairn_capture *capture, cairn_stream *stream,
                                  const cairn_clock *clock);

/* With the lock. Moves the ops so far to `part`, which is zeroed, and goes on with an empty trace.
 * Tensors that are still alive become external to both. */
void cairn_recording_cut(cairn_capture *capture, cairn_capture *part);

static inline bool cairn_records_streams(const cairn_capture *capture) {
    return capture->recorder && capture->recorder->member_count > 0;
}

/* A buffer that is used outside the capture that made it cannot be one of its temporaries. */
cairn_status cairn_note_unrecorded_use(cairn_buffer *buffer);

bool cairn_any_recording_is_open(void);

/* Fails if the stream is being recorded. `deed` finishes "Cannot ... during capture". */
cairn_status cairn_refuse_under_capture(cairn_stream *stream, const char *deed);

/* Fails where an open capture's mode forbids waiting for the whole device. */
cairn_status cairn_check_may_synchronize(void);

#endif
