/* Cuts the queries of attention over a paged cache into tiles, by the lengths that the op reads. */
#ifndef CAIRN_CPU_OPS_QUERY_TILES_H
#define CAIRN_CPU_OPS_QUERY_TILES_H

#include "cpu/executor.h"
#include "cpu/simd/attention/paged.h"

/* Goes through all the rows of the output. Those in no sequence come as sequences with no keys.
 * Zero is its initial state. */
typedef struct cairn_tile_cursor {
    cairn_query_tile tile; /* the latest; it has no rows once there are no more */
    cairn_sequence ahead;  /* the last one that was read */
    int64_t read;          /* sequences */
    bool has_ahead;        /* that one has yet to be tiled */
    int64_t item, query;   /* the first that is in no tile of this sequence or an earlier one */
} cairn_tile_cursor;

/* Moves to the next tile. It checks the lengths, but not the table. */
cairn_status cairn_next_tile(const cairn_op *op, cairn_tile_cursor *cursor);

/* Tells the steps' `touch` of all that a span of the tile reads, and that the tile writes. */
void cairn_touch_span(const cairn_op *op, const cairn_query_tile *tile, int64_t span,
                      cairn_steps *steps);

#endif
