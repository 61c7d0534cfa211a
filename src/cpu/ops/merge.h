/* Merges sorted runs of one line, in steps that each touch only a window of every run. The result
 * is that of one stable sort. */
#ifndef CAIRN_CPU_OPS_MERGE_H
#define CAIRN_CPU_OPS_MERGE_H

#include "ir/view.h"

enum { CAIRN_KEYS_AHEAD = 64 };

typedef struct cairn_sorted_run {
    /* Vectors. Either has no buffer if it is left out, but an input has values. */
    cairn_tensor values, indices;
    int64_t length;
    int64_t base;      /* what its indices count from, in the merged line */
    int64_t done, end; /* the window */

    /* The rest is the merge's own. */
    int heap;
    int64_t keys_from;
    uint64_t keys[CAIRN_KEYS_AHEAD];
} cairn_sorted_run;

/* Goes on until the output's window is full, or that of an input which has more is used up. The
 * inputs are in the line's order. */
void cairn_merge_windows(cairn_sorted_run *out, cairn_sorted_run *inputs, int count,
                         bool descending);

#endif
