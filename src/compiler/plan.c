#include "compiler/passes.h"

static cairn_status copy_source(cairn_plan *plan) {
    const cairn_list *source = &plan->source.nodes;
    plan->origins = calloc((size_t)source->count + 1, sizeof *plan->origins);
    if (!plan->origins)
        return CAIRN_NO_HEAP("a plan");
    for (int i = 0; i < source->count; i++) {
        const cairn_node *recorded = source->items[i];
        cairn_node *node = cairn_node_create(&recorded->op);
        CAIRN_TRY(cairn_list_adopt(&plan->steps, node));
        node->key = recorded->key;
        node->counter = recorded->counter;
        node->origins = node->last_origin = &plan->origins[i];
        node->origins->number = i;
    }
    return CAIRN_OK;
}

static void note_use(const cairn_operand *operand) {
    cairn_slot *slot = cairn_slot_of(operand);
    cairn_extent extent = cairn_view_extent(&operand->tensor);
    if (!slot || extent.begin == extent.end)
        return;
    if (slot->reach.begin < slot->reach.end)
        extent = (cairn_extent){cairn_min(extent.begin, slot->reach.begin),
                                cairn_max(extent.end, slot->reach.end)};
    slot->reach = extent;
    slot->alignment = (int)cairn_max(slot->alignment, cairn_dtype_bytes(operand->tensor.dtype));
    slot->is_written |= (operand->access & CAIRN_WRITE) != 0;
}

static void note_uses(const cairn_plan *plan) {
    for (int i = 0; i < plan->steps.count; i++)
        for (const cairn_node *node = plan->steps.items[i]; node; node = node->next)
            for (int k = 0; k < node->op.operand_count; k++)
                note_use(&node->operands[k]);
}

cairn_status cairn_compile(cairn_plan *plan) {
    CAIRN_TRY(copy_source(plan));
    CAIRN_TRY(cairn_eliminate_common_ops(plan));
    CAIRN_TRY(cairn_eliminate_dead_ops(plan));
    CAIRN_TRY(cairn_fuse_kernels(plan));
    CAIRN_TRY(cairn_eliminate_dead_ops(plan));
    CAIRN_TRY(cairn_attach_epilogues(plan));
    CAIRN_TRY(cairn_fuse_horizontally(plan));
    note_uses(plan);
    return cairn_plan_memory(plan);
}

void cairn_plan_clear(cairn_plan *plan) {
    cairn_list_clear(&plan->steps, cairn_node_free);
    cairn_listing_clear(&plan->source);
    free(plan->origins);
    *plan = (cairn_plan){0};
}
