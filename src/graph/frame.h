/* A frame is the state of one run of an executable: the memory behind each slot, and the jobs with
 * their operands on that memory. It can be used again, but by one run at a time. */
#ifndef CAIRN_GRAPH_FRAME_H
#define CAIRN_GRAPH_FRAME_H

#include "cairn/graph.h"
#include "graph/executable.h"

typedef struct cairn_frame {
    const cairn_executable *executable;
    cairn_job *jobs;
    cairn_operand *operands;
    cairn_binding *slots;
    cairn_buffer *temporaries; /* those with a place in the arena, in their slots' order */
    int temporary_count;
    char *arena; /* where those lie now */
    struct cairn_paged *arena_pages;
    bool has_poison; /* some of them may be marked invalid */
} cairn_frame;

/* `buffers` has one for each slot, of which the external slots' are used. */
cairn_status cairn_frame_create(const cairn_executable *executable, void *const *buffers,
                                cairn_frame **out);
void cairn_frame_destroy(cairn_frame *frame);

/* Starts a run, with a binding for each parameter and the temporaries in `arena`. While the pager
 * is on, `arena_pages` is that memory's record. */
void cairn_frame_bind(cairn_frame *frame, const cairn_binding *arguments, char *arena,
                      struct cairn_paged *arena_pages);

#endif
