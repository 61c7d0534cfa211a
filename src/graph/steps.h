/* Task groups and external events cut a capture into steps. A step is an event's action, or a
 * subgraph: a run of ops that is compiled and replayed by itself, and so can be replaced. The ops
 * after the last step stay in the capture's own trace. */
#ifndef CAIRN_GRAPH_STEPS_H
#define CAIRN_GRAPH_STEPS_H

#include "graph/replay.h"
#include "stream/external_event.h"

/* Every subgraph is one, though only some have a handle. The backlogs' lock guards it. */
struct cairn_task_group {
    atomic_int holds;
    cairn_replayer *ops; /* NULL once its graph is reset */
    bool is_ready;       /* its graph has been compiled */
    bool is_updated;     /* so its ops draw from their own key sources, and not the graph's */
    cairn_list replaced; /* earlier `ops`, whose replays may still be queued */
};

typedef struct cairn_step {
    cairn_task_group *subgraph; /* NULL for an event's action */
    cairn_event_step event;
} cairn_step;

/* These two need the captures' lock. The first makes a step of the ops recorded since the last. */
cairn_status cairn_steps_add_subgraph(cairn_capture *capture, cairn_task_group **out);
cairn_status cairn_steps_add_event(cairn_capture *capture, cairn_event_action action,
                                   cairn_external_event *event);

/* Compiles the subgraphs for this arena, and raises *memory_size to what they need of it. */
cairn_status cairn_steps_compile(const cairn_capture *capture, cairn_arena *arena,
                                 size_t *memory_size);

/* Replays the steps and then `last`, behind whatever holds the stream. */
cairn_status cairn_steps_replay(cairn_replayer *last, cairn_stream *stream);

/* With no replay held or queued. */
void cairn_steps_clear(cairn_capture *capture);

/* Ends a subgraph's ops, which have no replay queued, with their capture. */
void cairn_subgraph_destroy(void *ops);

#endif
