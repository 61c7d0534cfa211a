/* An executable is a compiled trace with its kernels chosen and its code generated. It never
 * changes once it is built, so any number of threads may run it at once, each in a frame of its
 * own. */
#ifndef CAIRN_GRAPH_EXECUTABLE_H
#define CAIRN_GRAPH_EXECUTABLE_H

#include "compiler/plan.h"
#include "cpu/executor.h"

typedef struct cairn_executable {
    const cairn_trace *source; /* which must outlast it */
    cairn_plan plan;
    cairn_job *jobs;   /* one for each of the plan's ops, with no operands yet */
    int *shared_slots; /* all but the temporaries */
    int shared_slot_count;
    int *parameter_uses; /* the plan's operands whose slot is a parameter */
    int parameter_use_count;
    /* Runs must take turns, as each writes an external slot or uses a host call's context. */
    bool shares_state;
    size_t workspace_offset, memory_size; /* of a run's arena, in which workspace comes last */
    cairn_accuracy_check *check;          /* NULL unless that is on */
} cairn_executable;

cairn_status cairn_executable_create(const cairn_trace *source, cairn_executable **out);

/* Accepts NULL. */
void cairn_executable_destroy(cairn_executable *executable);

#endif
