#include "ir/paged_attention.h"

#include <string.h>

#include "cairn/private.h"
#include "cairn/private_attention.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/scratch.h"

static const char *store_scalars(const cairn_instance *instance) {
    memcpy(instance->ranges->data, instance->scalars, instance->ranges->size);
    return NULL;
}

/* The numbers travel inside their ops, so unlike a copy from the host this waits for nothing, and
 * can be captured. */
static cairn_status write_numbers(cairn_stream *stream, const cairn_tensor *out,
                                  const int64_t *numbers) {
    static const cairn_dispatch_routine routine = {.name = "paged_attention_lengths",
                                                   .function = store_scalars};
    for (int64_t done = 0; done < out->shape[0]; done += CAIRN_MAX_DISPATCH_ARGUMENTS) {
        cairn_operand part = {*out, CAIRN_WRITE};
        part.tensor.offset += done;
        part.tensor.shape[0] = cairn_min(out->shape[0] - done, CAIRN_MAX_DISPATCH_ARGUMENTS);
        CAIRN_TRY(cairn_dispatch(stream, &routine, (const int32_t[]){1, 1, 1}, &part, 1,
                                 (const uint64_t *)numbers + done, (int)part.tensor.shape[0]));
    }
    return CAIRN_OK;
}

static cairn_status describe(cairn_op *op, const cairn_paged_attention *given) {
    const cairn_tensor *const tensors[CAIRN_PAGED_OPERANDS] = {
        [CAIRN_PAGED_TABLE] = given->table,
        [CAIRN_PAGED_QUERY_ENDS] = given->queries.tensor,
        [CAIRN_PAGED_KEY_ENDS] = given->keys.tensor,
        [CAIRN_PAGED_QUERY] = given->query,
        [CAIRN_PAGED_QUERY_ROPE] = given->query_rope,
        [CAIRN_PAGED_OUT] = given->out,
        [CAIRN_PAGED_LOGSUMEXP] = given->logsumexp,
        [CAIRN_PAGED_KEY_ROPE] = given->key_rope,
        [CAIRN_PAGED_KEY] = given->key.data,
        [CAIRN_PAGED_KEY_SCALES] = given->key.scales,
        [CAIRN_PAGED_KEY_OFFSETS] = given->key.offsets,
        [CAIRN_PAGED_VALUE] = given->value.data,
        [CAIRN_PAGED_VALUE_SCALES] = given->value.scales,
        [CAIRN_PAGED_VALUE_OFFSETS] = given->value.offsets,
        [CAIRN_PAGED_MASK] = given->mask,
        [CAIRN_PAGED_SINKS] = given->sinks};
    CAIRN_CHECK_TENSORS(op->name, given->query, given->key.data, given->value.data, given->out);
    CAIRN_TRY(cairn_check_views(op->name, tensors, CAIRN_PAGED_OPERANDS, true));
    for (int i = 0; i < CAIRN_PAGED_OPERANDS; i++)
        op->operands[i] = cairn_operand_of(
            tensors[i],
            i == CAIRN_PAGED_OUT || i == CAIRN_PAGED_LOGSUMEXP ? CAIRN_WRITE : CAIRN_READ);
    op->paged_attention = (cairn_paged_attention_attributes){
        .scale = (float)given->scale,
        .before = cairn_clamp(given->before, -CAIRN_MAX_ELEMENTS, CAIRN_MAX_ELEMENTS),
        .after = cairn_clamp(given->after, -CAIRN_MAX_ELEMENTS, CAIRN_MAX_ELEMENTS),
        .aligns_ends = given->aligns_ends,
        .packs_queries = given->queries.is_packed,
        .packs_keys = given->keys.is_packed,
        .scales_follow_sequences = given->scales_follow_sequences,
        .fixed_order = !cairn_strides_may_matter()};
    return CAIRN_OK;
}

/* For now the operand is the caller's own numbers, through a buffer that lasts for this call. */
static cairn_status borrow_ends(cairn_op *op, int operand, const cairn_lengths *lengths,
                                cairn_scratch *scratch) {
    if (!lengths->ends)
        return CAIRN_OK;
    CAIRN_REQUIRE(!lengths->tensor && lengths->count >= 0 && lengths->count <= CAIRN_MAX_SEQUENCES,
                  "%s: lengths are a tensor, or else up to %d numbers", op->name,
                  CAIRN_MAX_SEQUENCES);
    cairn_tensor view = cairn_view_dense(CAIRN_INT64, 1, &lengths->count);
    CAIRN_TRY(cairn_buffer_wrap((void *)lengths->ends, (size_t)lengths->count * sizeof(int64_t),
                                &view.buffer));
    scratch->buffers[scratch->count++] = view.buffer;
    op->operands[operand] = cairn_operand_of(&view, CAIRN_READ);
    return CAIRN_OK;
}

static cairn_status copy_ends(cairn_stream *stream, cairn_op *op, int operand,
                              const cairn_lengths *lengths, cairn_scratch *scratch) {
    if (!lengths->ends)
        return CAIRN_OK;
    cairn_tensor *view = &op->operands[operand].tensor;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, 1, &lengths->count, view));
    return write_numbers(stream, view, lengths->ends);
}

/* Lengths that the call has are checked at once, so that a wrong one spoils no output. */
static cairn_status launch_paged(cairn_stream *stream, cairn_op *op,
                                 const cairn_paged_attention *given, cairn_scratch *scratch) {
    CAIRN_TRY(borrow_ends(op, CAIRN_PAGED_QUERY_ENDS, &given->queries, scratch));
    CAIRN_TRY(borrow_ends(op, CAIRN_PAGED_KEY_ENDS, &given->keys, scratch));
    CAIRN_TRY(cairn_op_validate(op));
    cairn_sequence sequence = {0};
    const bool are_known = !given->queries.tensor && !given->keys.tensor;
    for (int64_t index = 0; are_known && index < cairn_sequence_count(op); index++)
        CAIRN_TRY(cairn_read_sequence(op, index, &sequence));
    if (cairn_view_count(given->out) == 0)
        return CAIRN_OK;
    CAIRN_TRY(copy_ends(stream, op, CAIRN_PAGED_QUERY_ENDS, &given->queries, scratch));
    CAIRN_TRY(copy_ends(stream, op, CAIRN_PAGED_KEY_ENDS, &given->keys, scratch));
    return cairn_launch(stream, op, NULL);
}

cairn_status cairn_paged_attention_forward(cairn_stream *stream,
                                           const cairn_paged_attention *attention) {
    cairn_operand operands[CAIRN_PAGED_OPERANDS];
    cairn_op op = {.opcode = CAIRN_OP_PAGED_ATTENTION,
                   .name = cairn_op_label_or("paged_attention"),
                   .operands = operands,
                   .operand_count = CAIRN_LENGTH(operands)};
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE(attention, "%s: the description is NULL", op.name);
    CAIRN_TRY(describe(&op, attention));
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch, launch_paged(stream, &op, attention, &scratch));
}
