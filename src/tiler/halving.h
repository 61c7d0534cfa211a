/* Chooses tiles by halving an op's iteration space until each region takes few enough pages. */
#ifndef CAIRN_TILER_HALVING_H
#define CAIRN_TILER_HALVING_H

#include "tiler/tiles.h"
#include "tiler/traffic.h"

/* Adds the tiles of one launch, with its operands where they lie. `traffic` may be NULL. Otherwise
 * it counts the tiles, and they stop short once it is too much. */
cairn_status cairn_halve_launch(cairn_tile_list *list, cairn_job *jobs, int count,
                                cairn_traffic *traffic);

#endif
