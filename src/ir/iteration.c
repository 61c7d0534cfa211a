#include "ir/iteration.h"

#include "ir/quantized.h"

cairn_iteration_axis *cairn_add_axis(cairn_iteration_space *space, int64_t size,
                                     cairn_axis_kind kind) {
    cairn_iteration_axis *axis = &space->axes[space->rank++];
    axis->size = size;
    axis->unit = 1;
    axis->kind = kind;
    for (int i = 0; i < CAIRN_MAX_KERNEL_OPERANDS; i++)
        axis->maps[i] = (cairn_index_map){CAIRN_NO_AXIS, 1, 1};
    return axis;
}

void cairn_follow_axis(cairn_iteration_axis *axis, const cairn_op *op, int operand, int own) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    bool moves = own >= 0 && own < view->rank && view->shape[own] != 1;
    axis->maps[operand].axis = moves ? own : CAIRN_NO_AXIS;
}

/* Adds an axis for each of a shape's, to which every operand broadcasts. */
static void add_broadcast_axes(cairn_iteration_space *space, const cairn_op *op, int rank,
                               const int64_t *shape) {
    for (int number = 0; number < rank; number++) {
        cairn_iteration_axis *axis = cairn_add_axis(space, shape[number], CAIRN_AXIS_PARALLEL);
        for (int i = 0; i < op->operand_count; i++)
            cairn_follow_axis(axis, op, i, number - (rank - cairn_op_tensor(op, i)->rank));
    }
}

void cairn_iterate_as_one(const cairn_op *op, cairn_iteration_space *space) {
    (void)op, (void)space;
}

void cairn_iterate_kernel(const cairn_op *op, cairn_iteration_space *space) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    add_broadcast_axes(space, op, kernel->rank, kernel->shape);
    for (int number = 0; number < kernel->rank; number++) {
        cairn_iteration_axis *axis = &space->axes[number];
        for (int i = 0; i < op->operand_count; i++)
            if ((op->operands[i].access & CAIRN_WRITE) && axis->maps[i].axis == CAIRN_NO_AXIS)
                axis->kind = CAIRN_AXIS_WHOLE;
        if (kernel->reduced >> number & 1)
            axis->kind = CAIRN_AXIS_REDUCED;
    }
}

/* The batch axes, M, N and K. */
void cairn_iterate_matmul(const cairn_op *op, cairn_iteration_space *space) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    const cairn_tensor *a = cairn_op_tensor(op, CAIRN_MATMUL_A);
    add_broadcast_axes(space, op, out->rank, out->shape);
    space->axes[out->rank - 2].maps[CAIRN_MATMUL_B].axis = CAIRN_NO_AXIS;
    space->axes[out->rank - 1].maps[CAIRN_MATMUL_A].axis = CAIRN_NO_AXIS;
    cairn_iteration_axis *k = cairn_add_axis(space, a->shape[a->rank - 1], CAIRN_AXIS_REDUCED);
    cairn_follow_axis(k, op, CAIRN_MATMUL_A, a->rank - 1);
    cairn_follow_axis(k, op, CAIRN_MATMUL_B, cairn_op_tensor(op, CAIRN_MATMUL_B)->rank - 2);
}

/* The axis runs along the rows of the operand, which is a packed weight. */
static void follow_panels(cairn_iteration_axis *axis, int operand) {
    axis->unit = CAIRN_PANEL_ROWS;
    axis->maps[operand] = (cairn_index_map){0, 1, CAIRN_PANEL_ROWS};
}

static cairn_iteration_axis *add_rows(cairn_iteration_space *space, const cairn_op *op, int like) {
    cairn_iteration_axis *axis =
        cairn_add_axis(space, cairn_op_tensor(op, like)->shape[0], CAIRN_AXIS_PARALLEL);
    for (int i = 0; i < op->operand_count; i++)
        cairn_follow_axis(axis, op, i, 0);
    return axis;
}

void cairn_iterate_activations(const cairn_op *op, cairn_iteration_space *space) {
    add_rows(space, op, CAIRN_PACK_SOURCE);
}

void cairn_iterate_pack(const cairn_op *op, cairn_iteration_space *space) {
    follow_panels(add_rows(space, op, CAIRN_PACK_SOURCE), CAIRN_PACK_OUT);
}

void cairn_iterate_dequantize(const cairn_op *op, cairn_iteration_space *space) {
    cairn_iteration_axis *rows = add_rows(space, op, CAIRN_DEQUANTIZE_OUT);
    if (!cairn_op_has(op, CAIRN_DEQUANTIZE_INDICES)) {
        follow_panels(rows, CAIRN_DEQUANTIZE_WEIGHT);
        return;
    }
    rows->maps[CAIRN_DEQUANTIZE_WEIGHT].axis = CAIRN_NO_AXIS;
    space->indirect_operand = CAIRN_DEQUANTIZE_WEIGHT;
    space->indirect_run = cairn_op_tensor(op, CAIRN_DEQUANTIZE_WEIGHT)->shape[1];
}

/* M, N and K. */
void cairn_iterate_quantized_matmul(const cairn_op *op, cairn_iteration_space *space) {
    add_broadcast_axes(space, op, 2, cairn_op_tensor(op, CAIRN_MATMUL_OUT)->shape);
    space->axes[0].maps[CAIRN_MATMUL_B].axis = CAIRN_NO_AXIS;
    space->axes[1].maps[CAIRN_MATMUL_A].axis = CAIRN_NO_AXIS;
    follow_panels(&space->axes[1], CAIRN_MATMUL_B);
    cairn_add_axis(space, op->quantized.columns, CAIRN_AXIS_WHOLE);
}

void cairn_iterate_gather(const cairn_op *op, cairn_iteration_space *space) {
    const cairn_tensor *list = cairn_op_tensor(op, CAIRN_INDEXED_LIST);
    add_broadcast_axes(space, op, list->rank, list->shape);
    for (int axis = 0; axis < list->rank; axis++)
        cairn_follow_axis(&space->axes[axis], op, CAIRN_INDEXED_TABLE, op->indexed.follows[axis]);
    space->indirect_operand = CAIRN_INDEXED_TABLE;
}

/* Points that differ only along axes which the table does not follow may land on one element. */
void cairn_iterate_scatter(const cairn_op *op, cairn_iteration_space *space) {
    cairn_iterate_gather(op, space);
    for (int axis = 0; axis < space->rank; axis++)
        if (op->indexed.follows[axis] < 0)
            space->axes[axis].kind = CAIRN_AXIS_ORDERED;
}

void cairn_iterate_lines(const cairn_op *op, cairn_iteration_space *space) {
    cairn_iterate_scan(op, space);
    if (op->opcode == CAIRN_OP_SEARCH) {
        space->rank--;
        return;
    }
    /* Any element of a sort's line may go to any place in its outputs. */
    for (int i = CAIRN_LINE_VALUES; i < op->operand_count; i++)
        space->axes[space->rank - 1].maps[i].axis = CAIRN_NO_AXIS;
}

void cairn_iterate_scan(const cairn_op *op, cairn_iteration_space *space) {
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_LINE_INPUT);
    add_broadcast_axes(space, op, input->rank, input->shape);
    space->axes[input->rank - 1].kind = CAIRN_AXIS_REDUCED;
}
