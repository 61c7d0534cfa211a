/* A compilation in progress, and its passes. No pass changes a bit of any result. */
#ifndef CAIRN_COMPILER_COMPILATION_H
#define CAIRN_COMPILER_COMPILATION_H

#include "compiler/node.h"
#include "compiler/plan.h"

typedef struct cairn_compilation {
    const cairn_trace *source;
    cairn_plan *plan;           /* the passes fill in its slots and its arena's size */
    cairn_buffer *placeholders; /* one for each slot */
    cairn_origin *origins;      /* one for each of the source's ops */
    cairn_list steps;           /* of cairn_node: the first node of each launch */
} cairn_compilation;

/* The passes, in the order in which they run. Each step is one node until epilogues are
 * attached. */
cairn_status cairn_eliminate_common_ops(cairn_compilation *work);
cairn_status cairn_eliminate_dead_ops(cairn_compilation *work);
cairn_status cairn_choose_layouts(cairn_compilation *work);
cairn_status cairn_eliminate_copies(cairn_compilation *work);
cairn_status cairn_fuse_kernels(cairn_compilation *work);
cairn_status cairn_attach_epilogues(cairn_compilation *work);
cairn_status cairn_fuse_horizontally(cairn_compilation *work);
cairn_status cairn_plan_memory(cairn_compilation *work);

/* A zeroed array with an element for each slot. NULL if there is no memory. */
static inline void *cairn_for_slots(const cairn_compilation *work, size_t element_size) {
    return calloc((size_t)work->source->slot_count + 1, element_size);
}

static inline void cairn_use_replacements(const cairn_compilation *work, cairn_node *node) {
    for (int i = 0; i < node->op.operand_count; i++)
        if (cairn_has_slot(&node->operands[i]))
            node->operands[i].tensor.buffer =
                &work->placeholders[work->plan->slots[cairn_slot_of(&node->operands[i])]
                                        .replacement];
}

#endif
