/* Drops ops, and a kernel's single stores, whose results nothing can ever read. */
#include "compiler/fuse_pair.h"
#include "compiler/passes.h"
#include "ir/footprint.h"

static bool is_wanted(const void *context, const cairn_slot *slot) {
    return ((const bool *)context)[slot->number];
}

static cairn_status prune(void **step, bool *wanted) {
    cairn_node *node = *step;
    bool any_wanted = false;
    bool all_wanted = true;
    for (int i = 0; i < node->op.operand_count; i++) {
        const cairn_slot *slot = cairn_slot_of(&node->operands[i]);
        if (slot && (node->operands[i].access & CAIRN_WRITE)) {
            any_wanted |= wanted[slot->number];
            all_wanted &= wanted[slot->number];
        }
    }
    if (!any_wanted && !cairn_has_other_effects(&node->op)) {
        cairn_node_free(node);
        *step = NULL;
    } else if (!all_wanted && cairn_is_workable_kernel(&node->op)) {
        return cairn_rewrite_kernel(step, is_wanted, wanted);
    }
    return CAIRN_OK;
}

/* Moves what is wanted from after the op to before it. */
static void look_before(const cairn_op *op, bool *wanted) {
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_slot *slot = cairn_slot_of(&op->operands[i]);
        if (slot && op->operands[i].access == CAIRN_WRITE &&
            cairn_view_fills_buffer(cairn_op_tensor(op, i)))
            wanted[slot->number] = false;
    }
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_slot *slot = cairn_slot_of(&op->operands[i]);
        if (slot && (op->operands[i].access & CAIRN_READ))
            wanted[slot->number] = true;
    }
}

cairn_status cairn_eliminate_dead_ops(cairn_plan *plan) {
    bool *wanted = cairn_for_slots(plan, sizeof *wanted);
    if (!wanted)
        return CAIRN_NO_HEAP("the compiler");
    for (int i = 0; i < plan->source.slots.count; i++)
        wanted[i] = ((const cairn_slot *)plan->source.slots.items[i])->standing != CAIRN_TEMPORARY;
    cairn_status status = CAIRN_OK;
    for (int i = plan->steps.count - 1; i >= 0 && status == CAIRN_OK; i--) {
        status = prune(&plan->steps.items[i], wanted);
        const cairn_node *node = plan->steps.items[i];
        if (node)
            look_before(&node->op, wanted);
    }
    cairn_list_compact(&plan->steps);
    free(wanted);
    return status;
}
