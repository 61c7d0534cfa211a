/* A region of an op may touch every page of an operand, as some columns of a matrix do. The tiler
 * then **stages** that operand: it copies it into temporaries, in which each region's elements lie
 * together, and runs the op on those. These are the steps of that. The list owns all they make. */
#ifndef CAIRN_TILER_STAGING_H
#define CAIRN_TILER_STAGING_H

#include "tiler/tiles.h"

/* A job for `op`, with a copy of its operands. It is yet to be prepared. */
cairn_status cairn_stage_job(cairn_tile_list *list, const cairn_op *op, cairn_job **out);

/* The bytes of the view's elements, where those that a stride of 0 repeats count once. */
int64_t cairn_distinct_bytes(const cairn_tensor *view);

/* Whether the view's axes lie in memory in their own order. */
bool cairn_is_row_major(const cairn_tensor *view);

/* A temporary with no gaps for the view's elements, row-major or else in the view's own order of
 * axes. It is the last of the list's. */
cairn_status cairn_stage_tensor(cairn_tile_list *list, const cairn_tensor *like, bool is_row_major,
                                cairn_tensor *out);

/* Adds a tile that frees the temporary which the view lies in. */
cairn_status cairn_stage_free(cairn_tile_list *list, const cairn_tensor *temporary);

/* A prepared job that copies the bits of one view to the other. */
cairn_status cairn_stage_copy(cairn_tile_list *list, const char *name, const cairn_tensor *to,
                              const cairn_tensor *from, cairn_job **out);

/* A range of an operand along one of its axes, and the temporary that stands in for that. */
typedef struct cairn_chunk {
    cairn_tensor view, temporary;
} cairn_chunk;

/* Adds tiles that go through `whole` once, in memory order and about `slab` pages at a time. They
 * copy each chunk to its temporary, or with `collects` back from it. */
cairn_status cairn_stage_chunks(cairn_tile_list *list, const char *name, const cairn_tensor *whole,
                                const cairn_chunk *chunks, int count, int64_t slab, bool collects);

#endif
