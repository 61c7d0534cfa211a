#include "compiler/node.h"

cairn_node *cairn_node_create(const cairn_op *op) {
    cairn_node *node = malloc(sizeof *node + (size_t)op->operand_count * sizeof(cairn_operand));
    if (!node)
        return NULL;
    *node = (cairn_node){.op = *op, .key = CAIRN_NO_KEY};
    node->op.operands = node->operands;
    for (int i = 0; op->operands && i < op->operand_count; i++)
        node->operands[i] = op->operands[i];
    return node;
}

void cairn_node_free(void *node) {
    for (cairn_node *member = node, *next = NULL; member; member = next) {
        next = member->next;
        free(member->owned_program);
        free(member);
    }
}
