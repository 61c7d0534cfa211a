/* The compiler's passes. Each rewrites the plan's steps, and keeps every bit of every result. */
#ifndef CAIRN_COMPILER_PASSES_H
#define CAIRN_COMPILER_PASSES_H

#include "compiler/plan.h"

/* In the order in which they run. Until epilogues are attached, each step is one node. */
cairn_status cairn_eliminate_common_ops(cairn_plan *plan);
cairn_status cairn_eliminate_dead_ops(cairn_plan *plan);
cairn_status cairn_fuse_kernels(cairn_plan *plan);
cairn_status cairn_attach_epilogues(cairn_plan *plan);
cairn_status cairn_fuse_horizontally(cairn_plan *plan);
cairn_status cairn_plan_memory(cairn_plan *plan);

/* A zeroed array with an element for each of the plan's slots. NULL if there is no memory. */
static inline void *cairn_for_slots(const cairn_plan *plan, size_t element_size) {
    return calloc((size_t)plan->source.slots.count + 1, element_size);
}

static inline bool cairn_is_temporary(const cairn_operand *operand) {
    return cairn_slot_of(operand) && cairn_slot_of(operand)->standing == CAIRN_TEMPORARY;
}

/* A kernel with no points stays exactly as it was recorded. */
static inline bool cairn_is_workable_kernel(const cairn_op *op) {
    return op->opcode == CAIRN_OP_KERNEL &&
           cairn_shape_count(op->kernel.rank, op->kernel.shape) > 0;
}

#endif
