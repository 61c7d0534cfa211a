/* Running an executable in a frame that has been bound. */
#ifndef CAIRN_GRAPH_RUN_H
#define CAIRN_GRAPH_RUN_H

#include "graph/frame.h"
#include "tiler/runner.h"

/* Runs every launch that can run, and returns the first failure. While the pager is on, they run as
 * `tiles`; otherwise that is NULL, and nothing is allocated unless an op fails. */
cairn_status cairn_run_frame(cairn_frame *frame, const cairn_random_key *keys,
                             cairn_tile_runner *tiles);

/* For a run that cannot start: marks all that it would have written invalid. */
void cairn_fail_frame(cairn_frame *frame, cairn_status status);

#endif
