/* Copy elimination: a copy between temporaries that only transposed, and that the layout pass has
 * left with nothing to do, is dropped. Its readers use its source. */
#include "compiler/compilation.h"
#include "ir/footprint.h"

/* Positions of steps, counted from 1 so that 0 means none. */
typedef struct history {
    int first_use, last_use, last_write;
} history;

static bool is_idle_copy(const cairn_plan *plan, const cairn_node *node) {
    const cairn_op *op = &node->op;
    if (!cairn_is_rewritable_kernel(op) || op->operand_count != 2 ||
        op->kernel.program->length != 2 || !op->kernel.program->is_plain ||
        op->operands[0].access != CAIRN_WRITE || op->operands[1].access != CAIRN_READ ||
        !cairn_is_temporary(&op->operands[0]) || !cairn_is_temporary(&op->operands[1]))
        return false;
    const cairn_tensor *to = cairn_op_tensor(op, 0);
    const cairn_tensor *from = cairn_op_tensor(op, 1);
    /* Every placeholder has the same address, so this compares just the layouts. */
    return cairn_views_coincide(to, from) && cairn_view_fills_buffer(to) &&
           to->buffer != from->buffer && to->buffer->size == from->buffer->size &&
           (plan->slots[to->buffer->slot].transposition.channels ||
            plan->slots[from->buffer->slot].transposition.channels);
}

/* The two may be one buffer if the source dies here, or if neither changes again. */
static bool try_to_join(history *to, history *from, int position) {
    if (to->first_use != position ||
        (from->last_use != position && cairn_max(from->last_write, to->last_write) > position))
        return false;
    from->last_use = (int)cairn_max(from->last_use, to->last_use);
    from->last_write = (int)cairn_max(from->last_write, to->last_write);
    return true;
}

static void find_histories(const cairn_compilation *work, history *histories) {
    for (int position = 1; position <= work->steps.count; position++) {
        const cairn_node *node = work->steps.items[position - 1];
        for (int i = 0; i < node->op.operand_count; i++) {
            if (!cairn_has_slot(&node->operands[i]))
                continue;
            history *own = &histories[cairn_slot_of(&node->operands[i])];
            own->first_use = own->first_use ? own->first_use : position;
            own->last_use = position;
            own->last_write = node->operands[i].access & CAIRN_WRITE ? position : own->last_write;
        }
    }
}

cairn_status cairn_eliminate_copies(cairn_compilation *work) {
    cairn_planned_slot *slots = work->plan->slots;
    history *histories = cairn_for_slots(work, sizeof *histories);
    if (!histories)
        return CAIRN_NO_HEAP("the compiler");
    find_histories(work, histories);
    for (int step = 0; step < work->steps.count; step++) {
        cairn_node *node = work->steps.items[step];
        cairn_use_replacements(work, node);
        if (!is_idle_copy(work->plan, node))
            continue;
        int to = cairn_slot_of(&node->operands[0]);
        int from = cairn_slot_of(&node->operands[1]);
        if (!try_to_join(&histories[to], &histories[from], step + 1))
            continue;
        slots[to].replacement = from;
        cairn_node_free(node);
        work->steps.items[step] = NULL;
    }
    for (int slot = 0; slot < work->source->slot_count; slot++)
        slots[slot].replacement = slots[slots[slot].replacement].replacement;
    cairn_list_compact(&work->steps);
    free(histories);
    return CAIRN_OK;
}
