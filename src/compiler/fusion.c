/* Vertical fusion: fuses each kernel with the kernels that produce its inputs, wherever they can
 * share one loop nest. */
#include "compiler/fuse_pair.h"
#include "compiler/order.h"

enum {
    /* A step may depend on thousands of others, so only the latest few are tried. */
    MAX_TRIES = 32,
    /* A producer whose result is broadcast is recomputed for each element. That must cost less than
     * the launch that fusion saves. */
    MAX_REPEATED_INSTRUCTIONS = 8
};

/* `loads` counts, for each slot, the operands anywhere in the plan that read it. */
static void count_loads(int *loads, const cairn_op *op, int sign) {
    for (int i = 0; i < op->operand_count; i++)
        if ((op->operands[i].access & CAIRN_READ) && cairn_has_slot(&op->operands[i]))
            loads[cairn_slot_of(&op->operands[i])] += sign;
}

/* The loads of the two kernels being fused are left out of the counts. */
static bool is_read_elsewhere(const void *context, const cairn_buffer *placeholder) {
    return placeholder->home != CAIRN_HOME_ARENA || ((const int *)context)[placeholder->slot] > 0;
}

static bool is_cheap_to_repeat(const cairn_program *program) {
    int cost = 0;
    for (int i = 0; i < program->length; i++) {
        const cairn_instruction *instruction = &program->instructions[i];
        bool slow =
            (instruction->primitive >= CAIRN_P_SQRT && instruction->primitive <= CAIRN_P_NORMAL) ||
            instruction->primitive == CAIRN_P_DIV || instruction->primitive == CAIRN_P_REM ||
            instruction->primitive == CAIRN_P_RANDOM;
        if (instruction->level != CAIRN_PER_OP && instruction->primitive != CAIRN_P_EXPAND)
            cost += slow ? MAX_REPEATED_INSTRUCTIONS : 1;
    }
    return cost <= MAX_REPEATED_INSTRUCTIONS;
}

/* A producer that is broadcast only along reduced axes is still computed once for each row. */
static bool is_worth_fusing(const cairn_domain *domain, const cairn_node *first) {
    for (int axis = 0; axis < domain->rank; axis++)
        if (domain->sources[0][axis].axis < 0 && !(domain->reduced >> axis & 1))
            return is_cheap_to_repeat(first->op.kernel.program);
    return true;
}

static bool find_domain(const cairn_node *first, const cairn_node *second, cairn_domain *domain) {
    for (int i = 0; i < first->op.operand_count; i++) {
        for (int j = 0; first->operands[i].access == CAIRN_WRITE && j < second->op.operand_count;
             j++)
            if (second->operands[j].access == CAIRN_READ &&
                cairn_slot_of(&second->operands[j]) == cairn_slot_of(&first->operands[i]) &&
                cairn_find_shared_domain(cairn_kernel_walk(&first->op, i),
                                         cairn_kernel_walk(&second->op, j), domain))
                return is_worth_fusing(domain, first);
    }
    return false;
}

/* If this gives a fused node, it frees the two that it replaces. */
static cairn_status try_to_fuse(int *loads, cairn_node *first, cairn_node *second,
                                cairn_node **out) {
    cairn_domain domain;
    *out = NULL;
    if (!first->is_fusible || !find_domain(first, second, &domain))
        return CAIRN_OK;
    count_loads(loads, &first->op, -1);
    count_loads(loads, &second->op, -1);
    cairn_status status = cairn_fuse_pair(&domain, first, second, is_read_elsewhere, loads, out);
    cairn_node *fused = *out;
    if (!fused) {
        count_loads(loads, &first->op, 1);
        count_loads(loads, &second->op, 1);
        return status;
    }
    count_loads(loads, &fused->op, 1);
    if (cairn_has_other_effects(&second->op) && !cairn_has_other_effects(&first->op))
        fused->op.name = second->op.name;
    first->last_origin->next = second->origins;
    fused->origins = first->origins;
    fused->last_origin = second->last_origin;
    cairn_node_free(first);
    cairn_node_free(second);
    return CAIRN_OK;
}

static cairn_status simplify(int *loads, void **step) {
    count_loads(loads, &((const cairn_node *)*step)->op, -1);
    cairn_status status = cairn_rewrite_kernel(step, is_read_elsewhere, loads);
    count_loads(loads, &((const cairn_node *)*step)->op, 1);
    return status;
}

static cairn_status visit(cairn_order *order, void *loads) {
    int position = order->position;
    if (!cairn_is_rewritable_kernel(&cairn_step_at(order, position)->op))
        return CAIRN_OK;
    CAIRN_TRY(simplify(loads, &order->work->steps.items[position]));
    if (!cairn_step_at(order, position)->is_fusible)
        return CAIRN_OK;
    cairn_node *fused = NULL;
    for (int i = 0; i < cairn_min(order->before_count, MAX_TRIES); i += !fused) {
        int earlier = order->before[i];
        fused = NULL;
        if (cairn_may_sink(order, earlier))
            CAIRN_TRY(try_to_fuse(loads, cairn_step_at(order, earlier),
                                  cairn_step_at(order, position), &fused));
        if (fused)
            cairn_sink(order, earlier, fused);
    }
    int latest = order->before_count > 0 ? order->before[0] : CAIRN_NOWHERE;
    if (latest == CAIRN_NOWHERE || !cairn_may_hoist(order, latest))
        return CAIRN_OK;
    CAIRN_TRY(
        try_to_fuse(loads, cairn_step_at(order, latest), cairn_step_at(order, position), &fused));
    if (fused)
        cairn_hoist(order, latest, fused);
    return CAIRN_OK;
}

cairn_status cairn_fuse_kernels(cairn_compilation *work) {
    int *loads = cairn_for_slots(work, sizeof *loads);
    if (!loads)
        return CAIRN_NO_HEAP("the compiler");
    for (int i = 0; i < work->steps.count; i++)
        count_loads(loads, &((const cairn_node *)work->steps.items[i])->op, 1);
    cairn_status status = cairn_walk_in_order(work, visit, loads);
    free(loads);
    return status;
}
