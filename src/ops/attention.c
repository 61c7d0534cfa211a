#include "cairn/attention.h"
#include "cairn/private.h"
#include "ops/checks.h"
#include "ops/launch.h"

/* `results` says how the op accesses the forward pass's outputs: forward writes them, and
 * backward reads them. */
static cairn_status describe(cairn_op *op, const cairn_attention *attention, cairn_access results) {
    CAIRN_REQUIRE(attention, "%s: the description is NULL", op->name);
    CAIRN_CHECK_TENSORS(op->name, attention->query, attention->key, attention->value,
                        attention->out);
    CAIRN_CHECK_OPTIONAL(op->name, attention->mask, attention->logsumexp, attention->random_key);
    cairn_operand *operands = op->operands;
    operands[CAIRN_ATTENTION_QUERY] = cairn_operand_of(attention->query, CAIRN_READ);
    operands[CAIRN_ATTENTION_KEY] = cairn_operand_of(attention->key, CAIRN_READ);
    operands[CAIRN_ATTENTION_VALUE] = cairn_operand_of(attention->value, CAIRN_READ);
    operands[CAIRN_ATTENTION_MASK] = cairn_operand_of(attention->mask, CAIRN_READ);
    operands[CAIRN_ATTENTION_OUT] = cairn_operand_of(attention->out, results);
    operands[CAIRN_ATTENTION_LOGSUMEXP] = cairn_operand_of(attention->logsumexp, results);
    operands[CAIRN_ATTENTION_RANDOM_KEY] = cairn_operand_of(attention->random_key, results);
    operands[CAIRN_ATTENTION_STATISTICS] = cairn_operand_of(NULL, results);
    op->attention = (cairn_attention_attributes){
        .scale = (float)attention->scale,
        .dropout = attention->dropout,
        .causal = attention->causal,
        .fixed_order = !cairn_strides_may_matter(),
        .diagonal = cairn_clamp(attention->diagonal, -CAIRN_MAX_ELEMENTS, CAIRN_MAX_ELEMENTS)};
    if (attention->query->rank == 4 && attention->key->rank == 4) {
        /* A query's numbers start at a multiple of 64, which is where Philox's groups start. */
        uint64_t *steps = op->attention.score_steps;
        steps[2] = (uint64_t)cairn_round_up(attention->key->shape[2], 64);
        steps[1] = steps[2] * (uint64_t)attention->query->shape[2];
        steps[0] = steps[1] * (uint64_t)attention->query->shape[1];
    }
    return CAIRN_OK;
}

cairn_status cairn_attention_forward(cairn_stream *stream, cairn_generator *generator,
                                     const cairn_attention *attention) {
    return cairn_attention_with_statistics(stream, generator, attention, NULL);
}

cairn_status cairn_attention_with_statistics(cairn_stream *stream, cairn_generator *generator,
                                             const cairn_attention *attention,
                                             const cairn_tensor *statistics) {
    cairn_operand operands[CAIRN_ATTENTION_GRAD_OUT];
    cairn_op op = {.opcode = CAIRN_OP_ATTENTION,
                   .name = "attention",
                   .operands = operands,
                   .operand_count = CAIRN_LENGTH(operands)};
    CAIRN_TRY(describe(&op, attention, CAIRN_WRITE));
    CAIRN_CHECK_OPTIONAL(op.name, statistics);
    operands[CAIRN_ATTENTION_STATISTICS] = cairn_operand_of(statistics, CAIRN_WRITE);
    return cairn_launch(stream, &op, generator);
}

cairn_status cairn_attention_backward(cairn_stream *stream, const cairn_tensor *grad_query,
                                      const cairn_tensor *grad_key, const cairn_tensor *grad_value,
                                      const cairn_tensor *grad_out,
                                      const cairn_attention *attention) {
    cairn_operand operands[CAIRN_ATTENTION_OPERANDS];
    cairn_op op = {.opcode = CAIRN_OP_ATTENTION_BACKWARD,
                   .name = "attention_backward",
                   .operands = operands,
                   .operand_count = CAIRN_LENGTH(operands)};
    CAIRN_TRY(describe(&op, attention, CAIRN_READ));
    CAIRN_CHECK_TENSORS(op.name, grad_query, grad_key, grad_value, grad_out);
    operands[CAIRN_ATTENTION_GRAD_OUT] = cairn_operand_of(grad_out, CAIRN_READ);
    operands[CAIRN_ATTENTION_GRAD_QUERY] = cairn_operand_of(grad_query, CAIRN_WRITE);
    operands[CAIRN_ATTENTION_GRAD_KEY] = cairn_operand_of(grad_key, CAIRN_WRITE);
    operands[CAIRN_ATTENTION_GRAD_VALUE] = cairn_operand_of(grad_value, CAIRN_WRITE);
    return cairn_launch(stream, &op, NULL);
}
