/* While the pager is on, each launch is cut into tiles that take little of the RAM budget. Together
 * they give the bits that it would give whole. The one list of tiles both tells the pager what to
 * prefetch, and is run. */
#ifndef CAIRN_TILER_TILER_H
#define CAIRN_TILER_TILER_H

#include "base/pages.h"
#include "memory/pager/access_plan.h"
#include "tiler/slicer.h"

typedef enum cairn_tile_kind {
    CAIRN_TILE_WHOLE, /* the jobs as they are */
    CAIRN_TILE_SLICE,
    CAIRN_TILE_GROUPS, /* an op with groups, which is cut only when it runs; its parts are the
                          bounds' */
    CAIRN_TILE_SPLIT   /* a range of a region's reduced axes; its other ranges are beside it */
} cairn_tile_kind;

typedef struct cairn_tile {
    cairn_job *jobs;
    int job_count;
    cairn_tile_kind kind;
    cairn_region region;
    cairn_split_range range;
    bool writes;                /* some output, and not just partial results */
    size_t workspace, partials; /* bytes */
    cairn_working_set parts;    /* that it touches, less any large indirect operand's */
} cairn_tile;

/* Zero is its initial state. It holds for as long as its jobs keep their addresses. */
typedef struct cairn_tile_list {
    cairn_tile *tiles;
    int count, capacity;
    int64_t most_pages; /* that any one tile needs */
} cairn_tile_list;

/* Adds the tiles of one launch, whose jobs are prepared. */
cairn_status cairn_tile_launch(cairn_tile_list *list, cairn_job *jobs, int count);

cairn_status cairn_publish_tiles(const cairn_tile_list *list, cairn_access_plan *plan);

void cairn_tile_list_clear(cairn_tile_list *list);

#endif
