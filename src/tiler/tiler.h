/* While the pager is on, each launch is cut into tiles that take little of the RAM budget. Together
 * they give the bits that it would give whole. */
#ifndef CAIRN_TILER_TILER_H
#define CAIRN_TILER_TILER_H

#include "tiler/tiles.h"

/* Adds the tiles of one launch, whose jobs are prepared. */
cairn_status cairn_tile_launch(cairn_tile_list *list, cairn_job *jobs, int count);

#endif
