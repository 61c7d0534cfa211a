/* Drops ops, and a kernel's single stores, whose results nothing can ever read. */
#include "compiler/compilation.h"
#include "compiler/fuse_pair.h"
#include "ir/footprint.h"

static bool is_wanted(const void *context, const cairn_buffer *placeholder) {
    return ((const bool *)context)[placeholder->slot];
}

static cairn_status prune(void **step, bool *wanted) {
    cairn_node *node = *step;
    bool any_wanted = false;
    bool all_wanted = true;
    for (int i = 0; i < node->op.operand_count; i++) {
        int slot = cairn_slot_of(&node->operands[i]);
        if (slot != CAIRN_NO_SLOT && (node->operands[i].access & CAIRN_WRITE)) {
            any_wanted |= wanted[slot];
            all_wanted &= wanted[slot];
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
        int slot = cairn_slot_of(&op->operands[i]);
        if (slot != CAIRN_NO_SLOT && op->operands[i].access == CAIRN_WRITE &&
            cairn_view_fills_buffer(cairn_op_tensor(op, i)))
            wanted[slot] = false;
    }
    for (int i = 0; i < op->operand_count; i++) {
        int slot = cairn_slot_of(&op->operands[i]);
        if (slot != CAIRN_NO_SLOT && (op->operands[i].access & CAIRN_READ))
            wanted[slot] = true;
    }
}

cairn_status cairn_eliminate_dead_ops(cairn_compilation *work) {
    bool *wanted = cairn_for_slots(work, sizeof *wanted);
    if (!wanted)
        return CAIRN_NO_HEAP("the compiler");
    for (int i = 0; i < work->source->slot_count; i++)
        wanted[i] = work->source->slots[i].kind != CAIRN_SLOT_TEMPORARY;
    cairn_status status = CAIRN_OK;
    for (int i = work->steps.count - 1; i >= 0 && status == CAIRN_OK; i--) {
        status = prune(&work->steps.items[i], wanted);
        const cairn_node *node = work->steps.items[i];
        if (node)
            look_before(&node->op, wanted);
    }
    cairn_list_compact(&work->steps);
    free(wanted);
    return status;
}
