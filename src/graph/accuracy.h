/* The accuracy checker, which compares each fused kernel with its traced ops run one by one. */
#ifndef CAIRN_GRAPH_ACCURACY_H
#define CAIRN_GRAPH_ACCURACY_H

#include "graph/frame.h"

/* Runs the launch that starts at job `first`, and is the plan's launch `number`. A difference is
 * printed, with where the inputs were saved, and is no failure. The checker's own runs are not
 * counted. */
cairn_status cairn_run_and_check(const cairn_frame *frame, int first, int number,
                                 const cairn_random_key *keys, void *workspace);

#endif
