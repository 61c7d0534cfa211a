#include "triton/module.h"

enum { MOST_NODES = 1 << 18 };

tt_node *cairn_tt_make(tt_module *module, tt_kind kind, const tt_type *type, int count,
                       tt_node *const *operands) {
    if (++module->node_count > MOST_NODES)
        TT_REFUSE(module->arena, "the kernel has more than %d operations", MOST_NODES);
    tt_node *node = TT_NEW(module->arena, tt_node);
    node->kind = kind;
    node->type = type ? *type : (tt_type){0};
    node->location = module->location;
    for (int i = 0; i < count; i++)
        cairn_tt_push(module->arena, &node->operands, operands[i]);
    return node;
}

tt_node *cairn_tt_insert(tt_module *module, tt_node *node) {
    node->is_in_body = module->body_depth > 0;
    if (node->is_in_body && node->type.rank > 0)
        TT_REFUSE(module->arena, "a function that combines or maps elements cannot make blocks");
    node->next = module->before;
    node->previous = node->next ? node->next->previous : module->last;
    *(node->previous ? &node->previous->next : &module->first) = node;
    *(node->next ? &node->next->previous : &module->last) = node;
    return node;
}

void cairn_tt_remove(tt_module *module, tt_node *node) {
    *(node->previous ? &node->previous->next : &module->first) = node->next;
    *(node->next ? &node->next->previous : &module->last) = node->previous;
}
