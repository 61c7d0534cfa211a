/* Turns a trace into nodes, runs the passes over them, and writes what is left as a plan. */
#include "compiler/compilation.h"

static cairn_status add_node(cairn_compilation *work, int number) {
    const cairn_traced_op *traced = &work->source->ops[number];
    const cairn_traced_operand *operands = cairn_operands_of(work->source, number);
    cairn_node *node = cairn_node_create(&traced->op);
    CAIRN_TRY(cairn_list_adopt(&work->steps, node));
    for (int i = 0; i < node->op.operand_count; i++) {
        node->operands[i] = operands[i].operand;
        if (operands[i].slot != CAIRN_NO_SLOT)
            node->operands[i].tensor.buffer = &work->placeholders[operands[i].slot];
    }
    node->key = traced->key;
    node->counter = traced->counter;
    node->origins = node->last_origin = &work->origins[number];
    node->origins->number = number;
    return CAIRN_OK;
}

static cairn_status read_source(cairn_compilation *work) {
    work->plan->slots = cairn_for_slots(work, sizeof *work->plan->slots);
    work->placeholders = cairn_for_slots(work, sizeof *work->placeholders);
    work->origins = calloc((size_t)work->source->op_count + 1, sizeof *work->origins);
    if (!work->plan->slots || !work->placeholders || !work->origins)
        return CAIRN_NO_HEAP("the compiler");
    for (int slot = 0; slot < work->source->slot_count; slot++) {
        work->placeholders[slot] = cairn_placeholder_for(work->source, slot);
        work->plan->slots[slot] = (cairn_planned_slot){.arena_offset = -1, .replacement = slot};
    }
    for (int i = 0; i < work->source->op_count; i++)
        CAIRN_TRY(add_node(work, i));
    return CAIRN_OK;
}

static void note_use(cairn_planned_slot *slot, const cairn_operand *operand) {
    cairn_extent extent = cairn_view_extent(&operand->tensor);
    if (extent.begin == extent.end)
        return;
    if (slot->reach.begin < slot->reach.end)
        extent = (cairn_extent){cairn_min(extent.begin, slot->reach.begin),
                                cairn_max(extent.end, slot->reach.end)};
    slot->reach = extent;
    slot->alignment = (int)cairn_max(slot->alignment, cairn_dtype_bytes(operand->tensor.dtype));
    slot->is_written |= (operand->access & CAIRN_WRITE) != 0;
}

static cairn_status write_node(cairn_plan *plan, cairn_node *node, int *origin_count) {
    int number = plan->code.op_count;
    CAIRN_TRY(cairn_trace_add_op(&plan->code, &node->op));
    if (node->owned_program)
        CAIRN_TRY(cairn_list_add(&plan->programs, node->owned_program));
    node->owned_program = NULL;
    plan->code.ops[number].key = node->key;
    plan->code.ops[number].counter = node->counter;
    for (int i = 0; i < node->op.operand_count; i++) {
        int slot = cairn_slot_of(&node->operands[i]);
        cairn_operands_of(&plan->code, number)[i].slot = slot;
        if (slot != CAIRN_NO_SLOT)
            note_use(&plan->slots[slot], &node->operands[i]);
    }
    cairn_planned_op *op = &plan->ops[number];
    *op = (cairn_planned_op){.is_fused = node->is_fusible, .first_origin = *origin_count};
    for (const cairn_origin *origin = node->origins; origin; origin = origin->next)
        plan->origins[op->first_origin + op->origin_count++] = origin->number;
    *origin_count += op->origin_count;
    return CAIRN_OK;
}

/* There are never more ops, or more origins, than the source has ops. */
static cairn_status write_plan(const cairn_compilation *work) {
    cairn_plan *plan = work->plan;
    plan->ops = calloc((size_t)work->source->op_count + 1, sizeof *plan->ops);
    plan->origins = calloc((size_t)work->source->op_count + 1, sizeof *plan->origins);
    if (!plan->ops || !plan->origins)
        return CAIRN_NO_HEAP("a plan");
    for (int i = 0, origin_count = 0; i < work->steps.count; i++) {
        int first = plan->code.op_count;
        for (cairn_node *node = work->steps.items[i]; node; node = node->next)
            CAIRN_TRY(write_node(plan, node, &origin_count));
        plan->ops[first].launch_length = plan->code.op_count - first;
    }
    return CAIRN_OK;
}

static cairn_status run_passes(cairn_compilation *work) {
    CAIRN_TRY(read_source(work));
    CAIRN_TRY(cairn_eliminate_common_ops(work));
    CAIRN_TRY(cairn_eliminate_dead_ops(work));
    CAIRN_TRY(cairn_choose_layouts(work));
    CAIRN_TRY(cairn_eliminate_copies(work));
    CAIRN_TRY(cairn_fuse_kernels(work));
    CAIRN_TRY(cairn_eliminate_dead_ops(work));
    CAIRN_TRY(cairn_attach_epilogues(work));
    CAIRN_TRY(cairn_fuse_horizontally(work));
    CAIRN_TRY(cairn_plan_memory(work));
    return write_plan(work);
}

cairn_status cairn_compile(const cairn_trace *source, cairn_plan *plan) {
    cairn_compilation work = {.source = source, .plan = plan};
    cairn_status status = run_passes(&work);
    cairn_list_clear(&work.steps, cairn_node_free);
    free(work.placeholders);
    free(work.origins);
    return status;
}

void cairn_plan_clear(cairn_plan *plan) {
    cairn_trace_clear(&plan->code);
    cairn_list_clear(&plan->programs, free);
    free(plan->ops);
    free(plan->slots);
    free(plan->origins);
    *plan = (cairn_plan){0};
}
