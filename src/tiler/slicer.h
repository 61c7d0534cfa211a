/* Narrows a launch to a region of its iteration space, which gives a smaller launch of the same
 * kind. The launch is one op, or a GEMM and an epilogue whose axes are the GEMM's first ones. */
#ifndef CAIRN_TILER_SLICER_H
#define CAIRN_TILER_SLICER_H

#include "base/pages.h"
#include "cpu/cpu.h"
#include "memory/pager/working_set.h"

/* A range along each iteration axis. */
typedef struct cairn_region {
    int64_t start[CAIRN_MAX_LOOPS], size[CAIRN_MAX_LOOPS];
} cairn_region;

static inline cairn_region cairn_region_of(const cairn_tensor *view) {
    cairn_region all = {0};
    for (int axis = 0; axis < view->rank; axis++)
        all.size[axis] = view->shape[axis];
    return all;
}

/* Here the operands of both ops are numbered together, the epilogue's from this number on. A mask
 * has a bit for each. */
enum {
    CAIRN_FIRST_EPILOGUE_OPERAND = CAIRN_MAX_KERNEL_OPERANDS,
    CAIRN_SLICED_OPERANDS = 2 * CAIRN_MAX_KERNEL_OPERANDS
};
#define CAIRN_EPILOGUE_OPERANDS (UINT32_MAX << CAIRN_FIRST_EPILOGUE_OPERAND)

typedef struct cairn_slicer {
    const cairn_job *whole;
    int count;
    cairn_iteration_space spaces[2];
    cairn_region domain;  /* all of the first op's space */
    uint32_t touched;     /* the operands in paged or lent memory, less the indirect one */
    uint32_t overwritten; /* as cairn_overwritten_operands gives */
    int indirect;         /* an operand too large to hold whole, or CAIRN_NO_OPERAND */

    /* The latest slice. */
    cairn_job jobs[2];
    cairn_operand operands[CAIRN_SLICED_OPERANDS];
} cairn_slicer;

bool cairn_has_reduced_axes(const cairn_iteration_space *space);

/* Whether the region's parts along the axis, run in turn, give what it would. */
bool cairn_may_cut(const cairn_iteration_space *space, const cairn_region *region, int axis);

/* The caller ends it with free(). */
cairn_status cairn_slicer_create(const cairn_job *jobs, bool has_epilogue, cairn_slicer **out);

/* Narrows the operands alone, which is enough for finding their pages. */
void cairn_slice_operands(cairn_slicer *self, const cairn_region *region);

/* Also prepares the jobs, and gives the workspace that they need. */
size_t cairn_slice(cairn_slicer *self, const cairn_region *region);

/* Adds the parts that these operands of the latest slice touch. */
void cairn_add_slice(const cairn_slicer *self, uint32_t operands, cairn_working_set *set);

/* The same for a whole op. */
void cairn_add_op(const cairn_op *op, cairn_working_set *set);

/* Bit i: the op writes every byte that operand i spans and reads none, so none is loaded. */
uint32_t cairn_overwritten_operands(const cairn_op *op);

/* The op's indirect operand, if that is large enough to be worth fetching page by page. */
int cairn_large_indirect_operand(const cairn_op *op);

/* Whether the operand is the caller's own memory that is read under a budget. Weights that are
 * copied in from a mapped file are, and would otherwise all be resident at once. */
bool cairn_is_lent(const cairn_operand *operand);

static inline int64_t cairn_pages_for(size_t size) {
    return (int64_t)((size + CAIRN_HUGE_PAGE - 1) / CAIRN_HUGE_PAGE);
}

/* The most pages that one index into the large indirect operand touches; 0 if there is none. */
int64_t cairn_pages_per_pick(const cairn_slicer *self);

#endif
