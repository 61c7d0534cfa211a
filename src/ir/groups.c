#include "ir/groups.h"

#include <inttypes.h>
#include <string.h>

#include "ir/validate.h"

cairn_tensor cairn_slice_of_group(const cairn_tensor *stack, int64_t group) {
    cairn_tensor own = *stack;
    own.offset += group * stack->strides[0];
    own.rank--;
    memcpy(own.shape, stack->shape + 1, (size_t)own.rank * sizeof *own.shape);
    memcpy(own.strides, stack->strides + 1, (size_t)own.rank * sizeof *own.strides);
    return own;
}

static bool bounds_k(const cairn_op *op) {
    return op->opcode == CAIRN_OP_GROUP_MATMUL && op->matmul.bounds_k;
}

static int64_t length_of(const cairn_op *op) {
    return cairn_op_tensor(op, CAIRN_MATMUL_A)->shape[bounds_k(op)];
}

static int64_t bound(const cairn_op *op, int64_t index) {
    const cairn_tensor *bounds = cairn_op_tensor(op, CAIRN_GROUP_BOUNDS);
    return ((const int64_t *)cairn_view_data(bounds))[index * bounds->strides[0]];
}

cairn_status cairn_check_group_bounds(const cairn_op *op) {
    for (int64_t group = 0; group < cairn_group_count(op); group++) {
        const int64_t start = bound(op, group);
        const int64_t end = bound(op, group + 1);
        if (start < 0 || start > end || end > length_of(op))
            return CAIRN_FAIL(CAIRN_OUT_OF_RANGE,
                              "%s: a group from %" PRId64 " to %" PRId64
                              " is out of bounds for an axis of size %" PRId64,
                              op->name, start, end, length_of(op));
    }
    return CAIRN_OK;
}

static void narrow(cairn_operand *operand, int axis, int64_t start, int64_t end) {
    operand->tensor.offset += start * operand->tensor.strides[axis];
    operand->tensor.shape[axis] = end - start;
}

static void choose(cairn_operand *operand, int64_t group) {
    if (operand->access != CAIRN_UNTOUCHED)
        operand->tensor = cairn_slice_of_group(&operand->tensor, group);
}

static void begin_member(cairn_member *member, const cairn_op *op, cairn_opcode opcode) {
    member->op = *op;
    member->op.opcode = opcode;
    member->op.operand_count = CAIRN_MATMUL_OPERANDS;
    member->op.operands = memcpy(member->operands, op->operands, sizeof member->operands);
    member->operands[CAIRN_MATMUL_OUT].access = CAIRN_WRITE;
    member->chosen = -1;
}

/* A quantised backward op widens the weight, and multiplies by that. */
static void widen_first(const cairn_op *op, cairn_member pair[2]) {
    const cairn_tensor *widened = cairn_op_tensor(op, CAIRN_GROUP_WIDENED);
    begin_member(&pair[0], op, CAIRN_OP_DEQUANTIZE);
    pair[0].op.operand_count = CAIRN_DEQUANTIZE_OPERANDS;
    pair[0].operands[CAIRN_DEQUANTIZE_OUT] = cairn_operand_of(widened, CAIRN_WRITE);
    pair[0].operands[CAIRN_DEQUANTIZE_WEIGHT] = pair[1].operands[CAIRN_MATMUL_B];
    pair[0].operands[CAIRN_DEQUANTIZE_INDICES] = cairn_operand_of(NULL, CAIRN_READ);
    pair[0].chosen = CAIRN_DEQUANTIZE_WEIGHT;
    pair[1].op.matmul = (cairn_matmul_attributes){
        .alpha = 1, .fixed_order = op->quantized.fixed_order, .is_member = true};
    pair[1].operands[CAIRN_MATMUL_B] = cairn_operand_of(widened, CAIRN_READ);
    pair[1].operands[CAIRN_MATMUL_BIAS] = cairn_operand_of(NULL, CAIRN_READ);
    pair[1].chosen = -1;
}

static int make_members(const cairn_op *op, int64_t group, int64_t start, int64_t end,
                        cairn_member out[CAIRN_MOST_MEMBERS]) {
    const bool widens = op->opcode == CAIRN_OP_QUANTIZED_GROUP_BACKWARD;
    cairn_member *product = &out[widens];
    cairn_operand *operands = product->operands;
    begin_member(product, op,
                 op->opcode == CAIRN_OP_QUANTIZED_GROUP_MATMUL ? CAIRN_OP_QUANTIZED_MATMUL
                                                               : CAIRN_OP_MATMUL);
    if (op->opcode == CAIRN_OP_GROUP_MATMUL)
        product->op.matmul.is_member = true;
    narrow(&operands[CAIRN_MATMUL_A], bounds_k(op), start, end);
    if (bounds_k(op)) {
        narrow(&operands[CAIRN_MATMUL_B], 0, start, end);
        choose(&operands[CAIRN_MATMUL_OUT], group);
        return 1;
    }
    narrow(&operands[CAIRN_MATMUL_OUT], 0, start, end);
    choose(&operands[CAIRN_MATMUL_B], group);
    product->chosen = CAIRN_MATMUL_B;
    if (widens)
        widen_first(op, out);
    else
        choose(&operands[CAIRN_MATMUL_BIAS], group);
    return 1 + widens;
}

/* A group with none of K still has its zeros to write. */
int cairn_members_of(const cairn_op *op, int64_t group, cairn_member out[CAIRN_MOST_MEMBERS]) {
    const int64_t start = bound(op, group);
    const int64_t end = bound(op, group + 1);
    if ((start == end && !bounds_k(op)) ||
        cairn_view_count(cairn_op_tensor(op, CAIRN_MATMUL_OUT)) == 0)
        return 0;
    return make_members(op, group, start, end, out);
}

int cairn_largest_members(const cairn_op *op, cairn_member out[CAIRN_MOST_MEMBERS]) {
    return make_members(op, 0, 0, length_of(op), out);
}

static bool is_stack(const cairn_op *op, int operand, int rank) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return view->rank == rank && view->shape[0] == cairn_group_count(op);
}

static bool is_matrix(const cairn_op *op, int operand, int64_t rows) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return view->rank == 2 && view->shape[0] == rows;
}

static bool fits_groups(const cairn_op *op) {
    const cairn_tensor *bounds = cairn_op_tensor(op, CAIRN_GROUP_BOUNDS);
    const bool has_bias = cairn_op_has(op, CAIRN_MATMUL_BIAS);
    if (bounds->dtype != CAIRN_INT64 || bounds->rank != 1 || bounds->shape[0] < 1 ||
        cairn_op_tensor(op, CAIRN_MATMUL_A)->rank != 2)
        return false;
    if (bounds_k(op))
        return is_stack(op, CAIRN_MATMUL_OUT, 3) && is_matrix(op, CAIRN_MATMUL_B, length_of(op)) &&
               !has_bias;
    return is_matrix(op, CAIRN_MATMUL_OUT, length_of(op)) && is_stack(op, CAIRN_MATMUL_B, 3) &&
           (op->opcode == CAIRN_OP_QUANTIZED_GROUP_BACKWARD || !has_bias ||
            is_stack(op, CAIRN_MATMUL_BIAS, 2));
}

cairn_status cairn_validate_groups(const cairn_op *op) {
    CAIRN_REQUIRE(op->operand_count == CAIRN_GROUP_OPERANDS && fits_groups(op),
                  "%s: the operands do not fit the groups", op->name);
    cairn_member members[CAIRN_MOST_MEMBERS];
    const int count = cairn_largest_members(op, members);
    if (count > 1)
        CAIRN_TRY(cairn_validate_dequantize(&members->op));
    const cairn_op *product = &members[count - 1].op;
    return product->opcode == CAIRN_OP_MATMUL ? cairn_validate_matmul(product)
                                              : cairn_validate_quantized_matmul(product);
}
