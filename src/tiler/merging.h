/* A line that is too long to sort in RAM is sorted as runs, which a tile then merges. The values
 * decide when that needs each page, so it holds them as it goes. */
#ifndef CAIRN_TILER_MERGING_H
#define CAIRN_TILER_MERGING_H

#include "cpu/ops/merge.h"
#include "tiler/tiles.h"

/* A merge holds a page of each run, and one each of the output's values and indices. */
enum { CAIRN_MERGED_PAGES = 2 };

typedef struct cairn_merge {
    int count;
    bool descending;
    cairn_sorted_run out, runs[];
} cairn_merge;

/* For a sort of one line, which has at least `count` elements. The list owns the result. */
cairn_status cairn_merge_create(cairn_tile_list *list, const cairn_op *sort, int count,
                                cairn_merge **out);

/* A prepared job that sorts one of the runs into a temporary. */
cairn_status cairn_merge_stage_run(cairn_tile_list *list, const cairn_op *sort, cairn_merge *merge,
                                   int index, cairn_job **out);

/* Adds the tiles that merge the runs, and free them. */
cairn_status cairn_merge_add_tiles(cairn_tile_list *list, cairn_job *sort, cairn_merge *merge);

/* Moves each window on, and adds its parts to the set. */
void cairn_merge_next_windows(cairn_merge *merge, cairn_working_set *set);

#endif
