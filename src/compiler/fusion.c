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

typedef struct usage {
    int loads;       /* the operands anywhere in the plan that read the slot */
    bool is_product; /* a GEMM writes it */
} usage;

static void count_loads(usage *slots, const cairn_op *op, int sign) {
    for (int i = 0; i < op->operand_count; i++)
        if ((op->operands[i].access & CAIRN_READ) && cairn_has_slot(&op->operands[i]))
            slots[cairn_slot_of(&op->operands[i])].loads += sign;
}

/* The loads of the two kernels being fused are left out of the counts. */
static bool is_read_elsewhere(const void *context, const cairn_buffer *placeholder) {
    return placeholder->home != CAIRN_HOME_ARENA ||
           ((const usage *)context)[placeholder->slot].loads > 0;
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

/* Whether the kernel finishes a product that is stored in any case, and the other reduces that down
 * its columns. Threads share such a reduction by columns and a GEMM by rows, so an epilogue writes
 * the result with less traffic between their caches. */
static bool is_better_as_epilogue(const usage *slots, const cairn_domain *domain,
                                  const cairn_op *op) {
    bool reads_product = false;
    bool stores_across = false;
    for (int i = 0; domain->reduced && !op->kernel.reduced && i < op->operand_count; i++) {
        const cairn_operand *operand = &op->operands[i];
        if (operand->access == CAIRN_READ && cairn_has_slot(operand))
            reads_product |= slots[cairn_slot_of(operand)].is_product;
        if (operand->access != CAIRN_WRITE || !is_read_elsewhere(slots, operand->tensor.buffer))
            continue;
        cairn_tensor view = cairn_view_in_domain(domain, 0, op->kernel.rank, &operand->tensor);
        for (int axis = 0; axis < view.rank; axis++)
            stores_across |= view.strides[axis] == 1 && !(domain->reduced >> axis & 1);
    }
    return reads_product && stores_across;
}

/* If this gives a fused node, it frees the two that it replaces. */
static cairn_status try_to_fuse(usage *slots, cairn_node *first, cairn_node *second,
                                cairn_node **out) {
    cairn_domain domain;
    *out = NULL;
    if (!first->is_fusible || !find_domain(first, second, &domain))
        return CAIRN_OK;
    count_loads(slots, &first->op, -1);
    count_loads(slots, &second->op, -1);
    cairn_status status =
        is_better_as_epilogue(slots, &domain, &first->op)
            ? CAIRN_OK
            : cairn_fuse_pair(&domain, first, second, is_read_elsewhere, slots, out);
    cairn_node *fused = *out;
    if (!fused) {
        count_loads(slots, &first->op, 1);
        count_loads(slots, &second->op, 1);
        return status;
    }
    count_loads(slots, &fused->op, 1);
    if (cairn_has_other_effects(&second->op) && !cairn_has_other_effects(&first->op))
        fused->op.name = second->op.name;
    first->last_origin->next = second->origins;
    fused->origins = first->origins;
    fused->last_origin = second->last_origin;
    cairn_node_free(first);
    cairn_node_free(second);
    return CAIRN_OK;
}

static cairn_status simplify(usage *slots, void **step) {
    count_loads(slots, &((const cairn_node *)*step)->op, -1);
    cairn_status status = cairn_rewrite_kernel(step, is_read_elsewhere, slots);
    count_loads(slots, &((const cairn_node *)*step)->op, 1);
    return status;
}

static cairn_status visit(cairn_order *order, void *slots) {
    int position = order->position;
    if (!cairn_is_rewritable_kernel(&cairn_step_at(order, position)->op))
        return CAIRN_OK;
    CAIRN_TRY(simplify(slots, &order->work->steps.items[position]));
    if (!cairn_step_at(order, position)->is_fusible)
        return CAIRN_OK;
    cairn_node *fused = NULL;
    for (int i = 0; i < cairn_min(order->before_count, MAX_TRIES); i += !fused) {
        int earlier = order->before[i];
        fused = NULL;
        if (cairn_may_sink(order, earlier))
            CAIRN_TRY(try_to_fuse(slots, cairn_step_at(order, earlier),
                                  cairn_step_at(order, position), &fused));
        if (fused)
            cairn_sink(order, earlier, fused);
    }
    int latest = order->before_count > 0 ? order->before[0] : CAIRN_NOWHERE;
    if (latest == CAIRN_NOWHERE || !cairn_may_hoist(order, latest))
        return CAIRN_OK;
    CAIRN_TRY(
        try_to_fuse(slots, cairn_step_at(order, latest), cairn_step_at(order, position), &fused));
    if (fused)
        cairn_hoist(order, latest, fused);
    return CAIRN_OK;
}

cairn_status cairn_fuse_kernels(cairn_compilation *work) {
    usage *slots = cairn_for_slots(work, sizeof *slots);
    if (!slots)
        return CAIRN_NO_HEAP("the compiler");
    for (int i = 0; i < work->steps.count; i++) {
        const cairn_node *node = work->steps.items[i];
        count_loads(slots, &node->op, 1);
        if (cairn_op_is(&node->op, CAIRN_IS_GEMM) &&
            cairn_has_slot(&node->operands[CAIRN_MATMUL_OUT]))
            slots[cairn_slot_of(&node->operands[CAIRN_MATMUL_OUT])].is_product = true;
    }
    cairn_status status = cairn_walk_in_order(work, visit, slots);
    free(slots);
    return status;
}
