/* Which ops give the same bits however their operands lie in memory. */
#ifndef CAIRN_IR_STRIDES_H
#define CAIRN_IR_STRIDES_H

#include "ir/opcode.h"

/* A matmul with more rows and more columns than this takes the packed path on every CPU, and that
 * path's order depends on K alone. */
enum { CAIRN_MOST_UNPACKED_ROWS = 24 };

static inline bool cairn_op_ignores_strides(const cairn_op *op) {
    if (op->opcode != CAIRN_OP_MATMUL)
        return cairn_op_is(op, CAIRN_HAS_PROGRAM) || cairn_op_is(op, CAIRN_TAKES_IMAGES);
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    return op->matmul.fixed_order ||
           cairn_min(out->shape[out->rank - 2], out->shape[out->rank - 1]) >
               CAIRN_MOST_UNPACKED_ROWS;
}

/* Any other op's bits depend on no stride. These choose a kernel by which strides are 1. */
static inline bool cairn_op_needs_unit_strides(const cairn_op *op) {
    return op->opcode == CAIRN_OP_ATTENTION || op->opcode == CAIRN_OP_ATTENTION_BACKWARD ||
           op->opcode == CAIRN_OP_PAGED_ATTENTION ||
           (cairn_op_is(op, CAIRN_IS_GEMM) && !cairn_op_is(op, CAIRN_TAKES_IMAGES));
}

#endif
