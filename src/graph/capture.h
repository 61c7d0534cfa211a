/* A capture is what a graph has recorded: a trace, and what its slots and keys stand for. It lasts
 * until the graph is reset. One lock guards the list of all captures, and whatever in them changes.
 */
#ifndef CAIRN_GRAPH_CAPTURE_H
#define CAIRN_GRAPH_CAPTURE_H

#include "cairn/random.h"
#include "ir/trace.h"

/* Where a replay gets one of its random keys, and how far the recorded ops have drawn from it. */
typedef struct cairn_key_source {
    cairn_generator *generator;
    /* 0 for the generator's state at the replay. Otherwise the state was saved under the capture
     * with this number, and stands for the key of that one's latest replay. */
    uint64_t lender;
    uint64_t counter;
    int number;
    bool is_drawn_from;

    /* Only where `lender` is 0. */
    struct cairn_key_source *in_force; /* what the generator's next recorded op draws from */
    bool was_replayed;
    cairn_random_key latest;
} cairn_key_source;

typedef struct cairn_capture {
    uint64_t number; /* from 1, and never used again; 0 for a subgraph's, which is in no list */
    cairn_trace trace;
    /* The buffer that each slot was recorded with. It has a hold, and an external one keeps its
     * memory too. A parameter's is NULL. */
    cairn_list buffers;
    int parameter_count;
    cairn_list key_sources;
    cairn_list adopted;
    cairn_list steps;                /* that come before the trace; see graph/steps.h */
    struct cairn_recorder *recorder; /* NULL once the recording has ended */
    struct cairn_capture *next;
} cairn_capture;

void cairn_captures_lock(void);

/* Passes `status` on. */
cairn_status cairn_captures_unlock(cairn_status status);

/* The capture with this number, with the lock held; or NULL, without it. */
cairn_capture *cairn_capture_lock_numbered(uint64_t number);

/* These three need the lock. */
cairn_capture *cairn_captures(void);
cairn_status cairn_capture_create(cairn_capture **out);
cairn_status cairn_capture_keep(cairn_capture *capture, void (*release)(void *context),
                                void *context);

/* It has no recorder, and no replay queued. Not inside a host call. */
void cairn_capture_destroy(cairn_capture *capture);

#endif
