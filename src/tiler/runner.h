/* Running a list of tiles, each with its pages held in RAM. */
#ifndef CAIRN_TILER_RUNNER_H
#define CAIRN_TILER_RUNNER_H

#include "memory/allocator.h"
#include "memory/pager/holds.h"
#include "tiler/tiler.h"

/* The caller fills in the first part, and zeroes the rest. */
typedef struct cairn_tile_runner {
    cairn_tile_list *list;
    cairn_access_plan *plan; /* in which the list was published, or NULL */
    cairn_pool *scratch;
    cairn_residency_policy policy;
    bool overwrites_data; /* so once it has written, stopping would lose something */

    bool has_written;
    int next; /* tile */
    cairn_slicer *slicer;
    cairn_buffer *partials;
} cairn_tile_runner;

/* Runs the list's next launch, which is made of these jobs. If it fails, each job's status says
 * whether that one did. */
cairn_status cairn_run_tiles(cairn_tile_runner *self, cairn_job *jobs, int count);

#endif
