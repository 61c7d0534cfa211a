#include "cairn/matmul.h"
#include "ops/launch.h"

cairn_status cairn_matmul(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *a,
                          const cairn_tensor *b, const cairn_tensor *bias, double alpha,
                          double beta) {
    CAIRN_CHECK_TENSORS("matmul", out, a, b);
    CAIRN_CHECK_OPTIONAL("matmul", bias);
    CAIRN_REQUIRE(!bias || cairn_view_broadcasts_to(bias, out->rank, out->shape),
                  "matmul: a bias of shape %s does not broadcast to %s", CAIRN_SHAPE_OF(bias),
                  CAIRN_SHAPE_OF(out));
    cairn_operand operands[CAIRN_MATMUL_OPERANDS] = {
        [CAIRN_MATMUL_OUT] = cairn_operand_of(out, CAIRN_WRITE),
        [CAIRN_MATMUL_A] = cairn_operand_of(a, CAIRN_READ),
        [CAIRN_MATMUL_B] = cairn_operand_of(b, CAIRN_READ),
        [CAIRN_MATMUL_BIAS] = cairn_operand_of(beta == 0 ? NULL : bias, CAIRN_READ)};
    cairn_op op = {.opcode = CAIRN_OP_MATMUL,
                   .name = "matmul",
                   .operands = operands,
                   .operand_count = CAIRN_MATMUL_OPERANDS,
                   .matmul = {(float)alpha, (float)beta, !cairn_strides_may_matter()}};
    return cairn_launch(stream, &op, NULL);
}
