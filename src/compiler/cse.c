/* Common subexpressions: an op that repeats an earlier one reads that one's results instead. */
#include <string.h>

#include "base/table.h"
#include "compiler/passes.h"

/* Sharing keeps the earlier results alive. Large ones are kept across this many ops at most, so
 * that what activation checkpointing recomputes on purpose is still recomputed. */
enum { NEAR_OPS = 16, SMALL_BYTES = 4096 };

typedef struct history {
    int writes;     /* by the whole listing */
    int last_use;   /* the position of the last op that names the slot */
    int last_write; /* one past the position of the latest write so far; 0 for none */
} history;

typedef struct sharer {
    history *slots;
    cairn_table seen;
} sharer;

static history *history_of(const sharer *self, const cairn_operand *operand) {
    return &self->slots[cairn_slot_of(operand)->number];
}

static bool same_layout(const cairn_tensor *a, const cairn_tensor *b) {
    return a->dtype == b->dtype && a->offset == b->offset && cairn_same_shape(a, b) &&
           memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(int64_t)) == 0;
}

static bool same_attributes(const cairn_op *a, const cairn_op *b) {
    if (a->opcode == CAIRN_OP_MATMUL)
        return cairn_same_bits(a->matmul.alpha, b->matmul.alpha) &&
               cairn_same_bits(a->matmul.beta, b->matmul.beta) &&
               a->matmul.fixed_order == b->matmul.fixed_order;
    const cairn_kernel_attributes *x = &a->kernel;
    const cairn_kernel_attributes *y = &b->kernel;
    bool same = x->program == y->program && x->rank == y->rank && x->reduced == y->reduced &&
                x->tree.lanes == y->tree.lanes && x->tree.chunk == y->tree.chunk &&
                memcmp(x->shape, y->shape, (size_t)x->rank * sizeof(int64_t)) == 0;
    for (int i = 0; same && i < x->program->scalar_count; i++)
        same = x->scalars[i].integer == y->scalars[i].integer;
    return same;
}

static bool same_work(const void *item, const void *key) {
    const cairn_node *a = item;
    const cairn_node *b = key;
    if (a->op.opcode != b->op.opcode || a->op.operand_count != b->op.operand_count ||
        a->key != b->key || a->counter != b->counter || !same_attributes(&a->op, &b->op))
        return false;
    for (int i = 0; i < a->op.operand_count; i++) {
        const cairn_operand *x = &a->operands[i];
        const cairn_operand *y = &b->operands[i];
        if (x->access != y->access || !same_layout(&x->tensor, &y->tensor) ||
            (x->access == CAIRN_WRITE ? x->tensor.buffer->size != y->tensor.buffer->size
                                      : x->tensor.buffer != y->tensor.buffer))
            return false;
    }
    return true;
}

static uint64_t hash_of(const cairn_node *node) {
    const cairn_op *op = &node->op;
    uint64_t hash = node->counter;
    if (op->opcode == CAIRN_OP_KERNEL)
        hash = cairn_hash_bytes(hash ^ (uintptr_t)op->kernel.program, op->kernel.scalars,
                                (size_t)op->kernel.program->scalar_count * sizeof(cairn_word));
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        if (op->operands[i].access == CAIRN_READ)
            hash = cairn_hash_word(hash, (uintptr_t)view->buffer);
        hash = cairn_hash_bytes(hash + (uint64_t)view->offset, view->shape,
                                (size_t)view->rank * sizeof(int64_t));
    }
    return hash;
}

/* Each of its outputs holds nothing but this op's result, from here to the end. */
static bool is_shareable(const sharer *self, const cairn_op *op) {
    if (!cairn_is_workable_kernel(op) && op->opcode != CAIRN_OP_MATMUL)
        return false;
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_operand *output = &op->operands[i];
        if (output->access != CAIRN_WRITE)
            continue;
        if (!cairn_slot_of(output) || history_of(self, output)->writes != 1 ||
            output->tensor.buffer->home != CAIRN_HOME_DEVICE)
            return false;
    }
    return true;
}

static bool may_stand_in(const sharer *self, const cairn_node *earlier, const cairn_node *node) {
    int position = node->origins->number;
    for (int i = 0; i < node->op.operand_count; i++) {
        const cairn_operand *own = &node->operands[i];
        const cairn_operand *other = &earlier->operands[i];
        if (own->access == CAIRN_READ && cairn_slot_of(own) &&
            history_of(self, own)->last_write > earlier->origins->number)
            return false;
        if (own->access != CAIRN_WRITE)
            continue;
        bool costly = cairn_is_temporary(other) && other->tensor.buffer->size > SMALL_BYTES &&
                      position - history_of(self, other)->last_use > NEAR_OPS;
        if (costly || !cairn_is_temporary(own))
            return false;
    }
    return true;
}

static cairn_status visit(sharer *self, void **step) {
    cairn_node *node = *step;
    for (int i = 0; i < node->op.operand_count; i++) {
        cairn_operand *operand = &node->operands[i];
        if (cairn_slot_of(operand) && cairn_slot_of(operand)->stand_in)
            operand->tensor.buffer = &cairn_slot_of(operand)->stand_in->buffer;
    }
    if (is_shareable(self, &node->op)) {
        uint64_t hash = hash_of(node);
        const cairn_node *earlier = cairn_table_find(&self->seen, hash, same_work, node);
        if (earlier && may_stand_in(self, earlier, node)) {
            for (int i = 0; i < node->op.operand_count; i++)
                if (node->operands[i].access == CAIRN_WRITE)
                    cairn_slot_of(&node->operands[i])->stand_in =
                        cairn_slot_of(&earlier->operands[i]);
            cairn_node_free(node);
            *step = NULL;
            return CAIRN_OK;
        }
        CAIRN_TRY(cairn_table_put(&self->seen, hash, same_work, node, node));
    }
    for (int i = 0; i < node->op.operand_count; i++)
        if ((node->operands[i].access & CAIRN_WRITE) && cairn_slot_of(&node->operands[i]))
            history_of(self, &node->operands[i])->last_write = node->origins->number + 1;
    return CAIRN_OK;
}

cairn_status cairn_eliminate_common_ops(cairn_plan *plan) {
    sharer self = {cairn_for_slots(plan, sizeof(history)), {0}};
    if (!self.slots)
        return CAIRN_NO_HEAP("the compiler");
    for (int position = 0; position < plan->steps.count; position++) {
        const cairn_node *node = plan->steps.items[position];
        for (int i = 0; i < node->op.operand_count; i++) {
            if (!cairn_slot_of(&node->operands[i]))
                continue;
            history *slot = history_of(&self, &node->operands[i]);
            slot->writes += (node->operands[i].access & CAIRN_WRITE) != 0;
            slot->last_use = position;
        }
    }
    cairn_status status = CAIRN_OK;
    for (int i = 0; i < plan->steps.count && status == CAIRN_OK; i++)
        status = visit(&self, &plan->steps.items[i]);
    cairn_list_compact(&plan->steps);
    cairn_table_clear(&self.seen);
    free(self.slots);
    return status;
}
