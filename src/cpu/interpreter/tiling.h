/* How the interpreter covers a kernel op's shape.
 *
 * The axes are folded into two, "down" and "across", and vectors run across. With no reduction,
 * across is the innermost axis. With a laned tree, across is the reduced axes; otherwise down is.
 */
#ifndef CAIRN_CPU_INTERPRETER_TILING_H
#define CAIRN_CPU_INTERPRETER_TILING_H

#include "cpu/axes.h"
#include "cpu/interpreter/registers.h"

typedef enum cairn_sweep { CAIRN_POINTWISE, CAIRN_REDUCE_ACROSS, CAIRN_REDUCE_DOWN } cairn_sweep;

typedef struct cairn_tiling {
    cairn_sweep sweep;
    bool is_epilogue;
    int across_axes, down_axes;     /* both 0 for a short op, whose one tile lies flat in memory */
    int64_t across, down;           /* the points each way */
    int64_t tile_across, tile_down; /* the largest tile */
    int64_t point_pitch, row_pitch; /* bytes in a per-point and in a per-row register */
    int64_t units;                  /* tiles if pointwise; otherwise groups of rows */
    int64_t chunks;                 /* in a row */
    bool split;                     /* threads share each row, chunk by chunk */
    int64_t tasks;
    double nanoseconds;                  /* a guess at the whole op's time on one core */
    const struct cairn_schedule *script; /* NULL unless generated code runs the tiles */
    cairn_axis axes[];                   /* those across, then those down */
} cairn_tiling;

size_t cairn_tiling_size(const cairn_op *op);

/* Chooses the sweep and its axes, with no script. An epilogue's two axes stay as they are. */
void cairn_tiling_arrange(const cairn_op *op, bool is_epilogue, cairn_tiling *tiling);

/* Chooses tiles and tasks, and returns the workspace that a split sweep needs. */
size_t cairn_tiling_cut(const cairn_op *op, cairn_tiling *tiling);

/* Both of those. */
size_t cairn_tiling_choose(const cairn_op *op, void *launch);

static inline size_t cairn_tiling_partials_size(const cairn_op *op, const cairn_tiling *tiling) {
    return (size_t)(op->kernel.program->reduction_count * tiling->chunks * tiling->units *
                    tiling->row_pitch);
}

static inline bool cairn_rows_fit_tile(const cairn_tiling *tiling) {
    return tiling->chunks == 1 &&
           (tiling->sweep == CAIRN_REDUCE_ACROSS ? tiling->across <= tiling->tile_across
                                                 : tiling->down <= tiling->tile_down);
}

#endif
