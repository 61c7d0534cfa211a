/* Common subexpression elimination: an op that repeats an earlier one is dropped, and its readers
 * use the earlier op's results. */
#include <string.h>

#include "base/table.h"
#include "compiler/compilation.h"

/* Reusing a result keeps it alive for longer. A large one is kept across this many ops at most, so
 * that what activation checkpointing recomputes on purpose is still recomputed. */
enum { NEAR_OPS = 16, SMALL_BYTES = 4096 };

typedef struct history {
    int writes;     /* by the whole trace */
    int last_use;   /* the position of the last op that names the slot */
    int last_write; /* one past the position of the latest write so far; 0 for none */
} history;

typedef struct eliminator {
    cairn_compilation *work;
    history *slots;
    cairn_table seen;
} eliminator;

static history *history_of(const eliminator *self, const cairn_operand *operand) {
    return &self->slots[cairn_slot_of(operand)];
}

static bool same_layout(const cairn_tensor *a, const cairn_tensor *b) {
    return a->dtype == b->dtype && a->offset == b->offset && cairn_same_shape(a, b) &&
           memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(int64_t)) == 0;
}

static bool same_computation(const void *item, const void *key) {
    const cairn_node *a = item;
    const cairn_node *b = key;
    if (a->op.opcode != b->op.opcode || a->op.operand_count != b->op.operand_count ||
        a->key != b->key || a->counter != b->counter)
        return false;
    for (int i = 0; i < a->op.operand_count; i++) {
        const cairn_operand *x = &a->operands[i];
        const cairn_operand *y = &b->operands[i];
        if (x->access != y->access || !same_layout(&x->tensor, &y->tensor) ||
            (x->access == CAIRN_WRITE ? x->tensor.buffer->size != y->tensor.buffer->size
                                      : x->tensor.buffer != y->tensor.buffer))
            return false;
    }
    return cairn_info_of(&a->op)->same_attributes(&a->op, &b->op);
}

static uint64_t hash_of(const cairn_node *node) {
    const cairn_op *op = &node->op;
    uint64_t hash = node->counter;
    if (cairn_op_is(op, CAIRN_HAS_PROGRAM))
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

/* An op can be reused or replaced only if nothing else in the trace writes its outputs. */
static bool is_shareable(const eliminator *self, const cairn_op *op) {
    if (cairn_op_is(op, CAIRN_IS_OPAQUE) ||
        (cairn_op_is(op, CAIRN_HAS_PROGRAM) && !cairn_is_rewritable_kernel(op)))
        return false;
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_operand *output = &op->operands[i];
        if (!(output->access & CAIRN_WRITE))
            continue;
        if (output->access != CAIRN_WRITE || !cairn_has_slot(output) ||
            history_of(self, output)->writes != 1 ||
            output->tensor.buffer->home == CAIRN_HOME_PINNED)
            return false;
    }
    return true;
}

static bool may_replace(const eliminator *self, const cairn_node *earlier, const cairn_node *node) {
    int position = node->origins->number;
    for (int i = 0; i < node->op.operand_count; i++) {
        const cairn_operand *own = &node->operands[i];
        const cairn_operand *other = &earlier->operands[i];
        if (own->access == CAIRN_READ && cairn_has_slot(own) &&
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

static cairn_status visit(eliminator *self, void **step) {
    cairn_node *node = *step;
    cairn_planned_slot *slots = self->work->plan->slots;
    cairn_use_replacements(self->work, node);
    if (is_shareable(self, &node->op)) {
        uint64_t hash = hash_of(node);
        const cairn_node *earlier = cairn_table_find(&self->seen, hash, same_computation, node);
        if (earlier && may_replace(self, earlier, node)) {
            for (int i = 0; i < node->op.operand_count; i++)
                if (node->operands[i].access == CAIRN_WRITE)
                    slots[cairn_slot_of(&node->operands[i])].replacement =
                        cairn_slot_of(&earlier->operands[i]);
            cairn_node_free(node);
            *step = NULL;
            return CAIRN_OK;
        }
        CAIRN_TRY(cairn_table_put(&self->seen, hash, same_computation, node, node));
    }
    for (int i = 0; i < node->op.operand_count; i++)
        if ((node->operands[i].access & CAIRN_WRITE) && cairn_has_slot(&node->operands[i]))
            history_of(self, &node->operands[i])->last_write = node->origins->number + 1;
    return CAIRN_OK;
}

cairn_status cairn_eliminate_common_ops(cairn_compilation *work) {
    eliminator self = {work, cairn_for_slots(work, sizeof(history)), {0}};
    if (!self.slots)
        return CAIRN_NO_HEAP("the compiler");
    for (int position = 0; position < work->steps.count; position++) {
        const cairn_node *node = work->steps.items[position];
        for (int i = 0; i < node->op.operand_count; i++) {
            if (!cairn_has_slot(&node->operands[i]))
                continue;
            history *slot = history_of(&self, &node->operands[i]);
            slot->writes += (node->operands[i].access & CAIRN_WRITE) != 0;
            slot->last_use = position;
        }
    }
    cairn_status status = CAIRN_OK;
    for (int i = 0; i < work->steps.count && status == CAIRN_OK; i++)
        status = visit(&self, &work->steps.items[i]);
    cairn_list_compact(&work->steps);
    cairn_table_clear(&self.seen);
    free(self.slots);
    return status;
}
