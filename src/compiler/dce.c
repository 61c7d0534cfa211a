/* Dead code elimination: drops ops, and single stores of kernels, whose results are never read. */
#include "compiler/compilation.h"
#include "compiler/fuse_pair.h"
#include "ir/footprint.h"

static bool is_live(const void *context, const cairn_buffer *placeholder) {
    return ((const bool *)context)[placeholder->slot];
}

static void leave_out_dead_outputs(cairn_node *node, const bool *live) {
    for (int i = 1; i < node->op.operand_count; i++) {
        int slot = cairn_slot_of(&node->operands[i]);
        if (slot != CAIRN_NO_SLOT && node->operands[i].access == CAIRN_WRITE && !live[slot])
            node->operands[i] = cairn_operand_of(NULL, CAIRN_UNTOUCHED);
    }
}

static cairn_status prune(void **step, bool *live) {
    cairn_node *node = *step;
    bool any_live = false;
    bool all_live = true;
    for (int i = 0; i < node->op.operand_count; i++) {
        int slot = cairn_slot_of(&node->operands[i]);
        if (slot != CAIRN_NO_SLOT && (node->operands[i].access & CAIRN_WRITE)) {
            any_live |= live[slot];
            all_live &= live[slot];
        }
    }
    if (!any_live && !cairn_has_other_effects(&node->op)) {
        cairn_node_free(node);
        *step = NULL;
    } else if (!all_live && cairn_is_rewritable_kernel(&node->op)) {
        return cairn_rewrite_kernel(step, is_live, live);
    } else if (!all_live && cairn_op_is(&node->op, CAIRN_HAS_OPTIONAL_OUTPUTS)) {
        leave_out_dead_outputs(node, live);
    }
    return CAIRN_OK;
}

/* Turns the set of slots that are live after the op into the set that is live before it. */
static void update_liveness(const cairn_op *op, bool *live) {
    for (int i = 0; i < op->operand_count; i++) {
        int slot = cairn_slot_of(&op->operands[i]);
        if (slot != CAIRN_NO_SLOT && op->operands[i].access == CAIRN_WRITE &&
            cairn_view_fills_buffer(cairn_op_tensor(op, i)))
            live[slot] = false;
    }
    for (int i = 0; i < op->operand_count; i++) {
        int slot = cairn_slot_of(&op->operands[i]);
        if (slot != CAIRN_NO_SLOT && (op->operands[i].access & CAIRN_READ))
            live[slot] = true;
    }
}

cairn_status cairn_eliminate_dead_ops(cairn_compilation *work) {
    bool *live = cairn_for_slots(work, sizeof *live);
    if (!live)
        return CAIRN_NO_HEAP("the compiler");
    for (int i = 0; i < work->source->slot_count; i++)
        live[i] = work->source->slots[i].kind != CAIRN_SLOT_TEMPORARY;
    cairn_status status = CAIRN_OK;
    for (int i = work->steps.count - 1; i >= 0 && status == CAIRN_OK; i--) {
        status = prune(&work->steps.items[i], live);
        const cairn_node *node = work->steps.items[i];
        if (node)
            update_liveness(&node->op, live);
    }
    cairn_list_compact(&work->steps);
    free(live);
    return status;
}
