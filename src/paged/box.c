#include "paged/box.h"

static const cairn_tensor *first_of(const cairn_op *op) {
    return cairn_op_tensor(op, 0);
}

static bool is_attention(const cairn_op *op) {
    return op->opcode == CAIRN_OP_ATTENTION || op->opcode == CAIRN_OP_ATTENTION_BACKWARD;
}

static bool is_indexed(const cairn_op *op) {
    return op->opcode == CAIRN_OP_GATHER || op->opcode == CAIRN_OP_SCATTER;
}

static void add_axes(cairn_cutter *self, int count, const int64_t *sizes) {
    for (int axis = 0; axis < count; axis++, self->rank++) {
        self->domain.start[self->rank] = 0;
        self->domain.size[self->rank] = sizes[axis];
    }
}

void cairn_find_domain(cairn_cutter *self) {
    cairn_op *op = &self->whole;
    self->rank = 0;
    if (op->opcode == CAIRN_OP_KERNEL) {
        add_axes(self, op->kernel.rank, op->kernel.shape);
    } else if (op->opcode == CAIRN_OP_MATMUL) {
        const cairn_tensor *a = cairn_op_tensor(op, CAIRN_MATMUL_A);
        self->order = cairn_cpu_fix_product(op);
        add_axes(self, first_of(op)->rank, first_of(op)->shape);
        add_axes(self, 1, &a->shape[a->rank - 1]);
    } else if (is_indexed(op)) {
        const cairn_tensor *list = cairn_op_tensor(op, CAIRN_INDEXED_LIST);
        add_axes(self, list->rank, list->shape);
    } else if (is_attention(op)) {
        /* Dropout's numbers go by a point's place in the whole batch. */
        add_axes(self, op->attention.dropout == 0, first_of(op)->shape);
    } else if (op->opcode == CAIRN_OP_GROUP_MATMUL) {
        add_axes(self, 0, NULL); /* which rows it takes is not known until it runs */
    } else {
        add_axes(self, first_of(op)->rank - 1, first_of(op)->shape);
    }
}

/* The operand's own axis that walks the domain's, or a negative number. */
static int own_axis(const cairn_cutter *self, int operand, int axis) {
    const cairn_op *op = &self->whole;
    int rank = cairn_op_tensor(op, operand)->rank;
    if (is_attention(op))
        return rank == 4 || operand == CAIRN_ATTENTION_LOGSUMEXP ? 0 : -1;
    if (is_indexed(op) && operand == CAIRN_INDEXED_TABLE)
        return op->indexed.follows[axis];
    if (op->opcode == CAIRN_OP_KERNEL || is_indexed(op))
        return axis - (self->rank - rank);
    if (op->opcode != CAIRN_OP_MATMUL)
        return axis < rank ? axis : -1;
    int depth = self->rank - 1;
    if (operand == CAIRN_MATMUL_A && axis >= depth - 1)
        return axis == depth ? rank - 1 : -1;
    if (operand == CAIRN_MATMUL_B && (axis == depth || axis == depth - 2))
        return axis == depth ? rank - 2 : -1;
    return axis == depth ? -1 : axis - (depth - rank);
}

bool cairn_may_cut(const cairn_cutter *self, const cairn_box *box, int axis) {
    const cairn_op *op = &self->whole;
    bool may = box->size[axis] > 1;
    if (op->opcode == CAIRN_OP_KERNEL) {
        may &= !(op->kernel.reduced >> axis & 1);
        for (int i = 0; may && i < op->operand_count; i++)
            may = !(op->operands[i].access & CAIRN_WRITE) ||
                  cairn_broadcast_stride(cairn_op_tensor(op, i), self->rank, axis) != 0;
    } else if (op->opcode == CAIRN_OP_MATMUL) {
        int rows = self->rank - (self->order.is_swapped ? 2 : 3);
        may &= axis != self->rank - 1 && (axis != rows || self->order.may_cut_rows);
    } else if (op->opcode == CAIRN_OP_SCATTER && op->indexed.follows[axis] < 0) {
        /* Points that land on the same element must keep their row-major order. */
        for (int outer = 0; outer < axis; outer++)
            may &= op->indexed.follows[outer] >= 0 || box->size[outer] == 1;
    }
    return may;
}

void cairn_narrow(cairn_cutter *self, const cairn_box *box) {
    self->piece = self->whole;
    self->piece.operands = self->operands;
    for (int i = 0; i < self->whole.operand_count; i++) {
        self->operands[i] = self->whole.operands[i];
        cairn_tensor *view = &self->operands[i].tensor;
        for (int axis = 0; axis < self->rank; axis++) {
            int own = own_axis(self, i, axis);
            if (own >= 0 && view->shape[own] != 1) {
                view->offset += box->start[axis] * view->strides[own];
                view->shape[own] = box->size[axis];
            }
        }
    }
    for (int axis = 0; self->whole.opcode == CAIRN_OP_KERNEL && axis < self->rank; axis++)
        self->piece.kernel.shape[axis] = box->size[axis];
}

void cairn_add_box(cairn_cutter *self, const cairn_box *box) {
    cairn_narrow(self, box);
    cairn_add_operands(self->pass, &self->piece, self->overwritten, self->windowed);
}
