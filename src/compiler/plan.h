/* A plan is a trace, compiled: fewer launches, with the temporaries packed into one arena. It gives
 * the bits that the trace's ops would. Like a trace, it is plain data. */
#ifndef CAIRN_COMPILER_PLAN_H
#define CAIRN_COMPILER_PLAN_H

#include "compiler/transposition.h"
#include "ir/trace.h"

typedef struct cairn_planned_op {
    /* How many ops run as one launch from this one on: a matmul and its epilogue, or independent
     * kernels. It is 0 for all but the first of them. */
    int launch_length;
    bool is_fused; /* its program is the compiler's own, and is worth generating code for */
    int first_origin, origin_count;
} cairn_planned_op;

typedef struct cairn_planned_slot {
    cairn_extent reach; /* the bytes that the plan touches */
    int alignment;
    bool is_written;
    int64_t arena_offset;              /* of a temporary; -1 if the plan does not need it */
    int replacement;                   /* the slot that is used in its place, or itself */
    cairn_transposition transposition; /* from the source's views of it to the plan's */
} cairn_planned_slot;

/* Zero is its initial state. */
typedef struct cairn_plan {
    cairn_trace code;          /* the ops to run; their slots are the source trace's */
    cairn_planned_op *ops;     /* one for each of those */
    cairn_planned_slot *slots; /* one for each slot */
    int *origins;              /* the source's ops whose work each planned op does */
    cairn_list programs;       /* the fused programs, which the plan owns */
    size_t arena_size;
} cairn_plan;

/* Takes time in proportion to the number of ops. After a failure the plan can only be cleared. */
cairn_status cairn_compile(const cairn_trace *source, cairn_plan *plan);

void cairn_plan_clear(cairn_plan *plan);

#endif
