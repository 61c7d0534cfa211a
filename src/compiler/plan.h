/* A plan is a listing, compiled: fewer launches, with the temporaries packed into one arena. It
 * gives the bits that the listing's ops would. */
#ifndef CAIRN_COMPILER_PLAN_H
#define CAIRN_COMPILER_PLAN_H

#include "ir/trace.h"

/* Zero is its initial state. */
typedef struct cairn_plan {
    cairn_listing source;
    cairn_origin *origins; /* one for each of the source's ops */
    cairn_list steps;      /* each is the first node of one launch */
    size_t arena_size;
} cairn_plan;

/* Fills in the rest from `source`, whose slots' standings must be final. Takes time in proportion
 * to the number of ops. After a failure the plan can only be cleared. */
cairn_status cairn_compile(cairn_plan *plan);

void cairn_plan_clear(cairn_plan *plan);

#endif
