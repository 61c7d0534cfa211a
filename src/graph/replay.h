/* Queueing a run of a compiled capture as one task. */
#ifndef CAIRN_GRAPH_REPLAY_H
#define CAIRN_GRAPH_REPLAY_H

#include "graph/capture.h"
#include "graph/frame.h"
#include "graph/pool.h"
#include "stream/stream.h"

/* Zero is its initial state. One thread at a time uses it, apart from the replays themselves. */
typedef struct cairn_replayer {
    cairn_capture *capture;
    cairn_executable *executable;
    cairn_arena *arena;
    /* Each run takes its arena from its queue's workspace. The pool's arena is then only a lock,
     * and only for a graph that writes the same buffers at every run. */
    bool uses_workspace;
    cairn_list frames;  /* one for each queue that has run it, as a queue runs one task at a time */
    atomic_int replays; /* queued or running */
    atomic_int held_replays; /* in streams' backlogs */
} cairn_replayer;

/* Compiles its capture, whose recording has ended. */
cairn_status cairn_replayer_compile(cairn_replayer *replayer);

/* Adds a replay to the stream's queue, as queue mode `mode` does. The bindings have been checked.
 */
cairn_status cairn_queue_replay(cairn_replayer *replayer, cairn_stream *stream,
                                const cairn_binding *bindings, int mode);

/* The same from a backlog, with the keys that were taken at the replay's call. */
cairn_status cairn_queue_replay_with_keys(cairn_replayer *replayer, cairn_stream *stream,
                                          const cairn_random_key *keys, int key_count);

/* Queueing a replay does this too. One that is held needs it at its call. */
void cairn_clear_written_stamps(const cairn_replayer *replayer, const cairn_binding *bindings);

/* With no replay queued. It leaves the capture alone. */
void cairn_replayer_clear(cairn_replayer *replayer);

#endif
