/* Cache blocking: how the interpreter divides a kernel op's shape into blocks, which are rectangles
 * whose registers fit in L1.
 *
 * The axes are flattened into two, "down" and "across", and vectors run across. With no reduction,
 * across is the innermost axis. If the reduction order has several lanes, the reduced axes lie
 * across; otherwise they lie down. They also lie down where memory is contiguous along a kept axis,
 * as it is for a channels-last image. Each lane is then a row of accumulators. */
#ifndef CAIRN_CPU_INTERPRETER_BLOCKING_H
#define CAIRN_CPU_INTERPRETER_BLOCKING_H

#include "cpu/axes.h"
#include "cpu/interpreter/registers.h"

typedef enum cairn_traversal {
    CAIRN_POINTWISE,
    CAIRN_REDUCE_ACROSS,
    CAIRN_REDUCE_DOWN
} cairn_traversal;

typedef struct cairn_blocking {
    cairn_traversal traversal;
    bool is_epilogue;
    int lanes_down; /* a reduction's rows of accumulators, if it has lanes and lies down; or 0 */
    int across_axes, down_axes; /* both 0 for a short op, whose one block lies flat in memory */
    int64_t across, down;       /* the points each way */
    int64_t line;               /* no block crosses a multiple of this many points across */
    int64_t block_across, block_down; /* the largest block */
    int64_t point_pitch, row_pitch;   /* bytes in a per-point and in a per-row register */
    int64_t units;                    /* blocks if pointwise; otherwise groups of rows */
    int64_t chunks;                   /* in a row */
    bool split;                       /* threads share each row, chunk by chunk */
    int64_t tasks;
    double nanoseconds;                    /* a guess at the whole op's time on one core */
    const struct cairn_schedule *schedule; /* NULL unless generated code runs the blocks */
    cairn_axis axes[];                     /* those across, then those down */
} cairn_blocking;

size_t cairn_blocking_size(const cairn_op *op);

/* Chooses the traversal and its axes, with no schedule. An epilogue's last axis lies across, and
 * its others keep their order. */
void cairn_blocking_arrange(const cairn_op *op, bool is_epilogue, cairn_blocking *blocking);

/* Chooses blocks and tasks, and returns the bytes of workspace that split rows need. */
size_t cairn_blocking_cut(const cairn_op *op, cairn_blocking *blocking);

/* Does both of those, for a kernel that is not an epilogue. */
size_t cairn_blocking_choose(const cairn_op *op, void *launch);

static inline size_t cairn_blocking_partials_size(const cairn_op *op,
                                                  const cairn_blocking *blocking) {
    return (size_t)(op->kernel.program->reduction_count * blocking->chunks * blocking->units *
                    blocking->row_pitch);
}

/* Whether the operand is contiguous downwards, and not across. */
bool cairn_operand_is_transposed(const cairn_blocking *blocking, int operand);

/* Whether the points across every block are evenly spaced in each operand. */
static inline bool cairn_has_one_stride_across(const cairn_blocking *blocking) {
    return blocking->across_axes == 1 || blocking->line < blocking->across;
}

/* Beyond its program's per-row registers, each reduction has one for the current chunk's result,
 * and one for each lane that lies down. */
static inline int cairn_spare_registers(const cairn_program *program,
                                        const cairn_blocking *blocking) {
    return program->reduction_count * (1 + blocking->lanes_down);
}

static inline bool cairn_rows_fit_block(const cairn_blocking *blocking) {
    return blocking->chunks == 1 &&
           (blocking->traversal == CAIRN_REDUCE_ACROSS ? blocking->across <= blocking->block_across
                                                       : blocking->down <= blocking->block_down);
}

#endif
