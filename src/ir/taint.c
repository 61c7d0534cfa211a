#include "ir/taint.h"

#include "ir/validity.h"

enum { MASK_BITS = 32 };

/* The input operands that each output is computed from, and those that the checks read. */
typedef struct dependencies {
    uint32_t of_output[CAIRN_MAX_KERNEL_OPERANDS];
    uint32_t of_checks;
} dependencies;

static bool has(uint32_t mask, int operand) {
    return operand < MASK_BITS && (mask >> operand & 1);
}

static dependencies dependencies_of_kernel(const cairn_program *program) {
    dependencies found = {{0}, 0};
    uint32_t sources[CAIRN_MAX_INSTRUCTIONS] = {0};
    for (int i = 0; i < program->length; i++) {
        const cairn_instruction *instruction = &program->instructions[i];
        sources[i] = instruction->primitive == CAIRN_P_LOAD ? 1U << instruction->number : 0;
        for (int k = 0; k < instruction->arity; k++)
            sources[i] |= sources[instruction->arguments[k]];
        if (instruction->primitive == CAIRN_P_CHECK)
            found.of_checks |= sources[i];
        /* The stores come after every check. */
        if (instruction->primitive == CAIRN_P_STORE)
            found.of_output[instruction->number] |=
                sources[i] | (instruction->survives_checks ? 0 : found.of_checks);
    }
    return found;
}

static dependencies dependencies_of(const cairn_op *op) {
    if (cairn_op_is(op, CAIRN_HAS_PROGRAM))
        return dependencies_of_kernel(op->kernel.program);
    dependencies found = {{0}, 0};
    for (int i = 0; i < op->operand_count; i++)
        found.of_output[i] = UINT32_MAX;
    return found;
}

/* Whether each element of the input reaches only that same element of the output. */
static bool updates_in_place(const cairn_op *op, int input, int output) {
    const cairn_tensor *view = cairn_op_tensor(op, output);
    return input == output ||
           (cairn_info_of(op)->in_place(op, input) == CAIRN_IN_PLACE_ELEMENTWISE &&
            cairn_op_tensor(op, input)->buffer == view->buffer &&
            cairn_views_coincide(cairn_op_tensor(op, input), view));
}

/* `partly` are those of the invalid inputs that also have valid bytes. */
static void spread(const cairn_op *op, uint32_t invalid, uint32_t partly, cairn_taint *out) {
    dependencies needs = dependencies_of(op);
    out->mutes_checks = (needs.of_checks & invalid) != 0;
    for (int output = 0; output < op->operand_count; output++) {
        if (!(op->operands[output].access & CAIRN_WRITE))
            continue;
        uint32_t sources = needs.of_output[output] & invalid;
        bool spoils = false;
        for (int input = 0; input < op->operand_count; input++)
            spoils |= has(sources, input) && (!has(partly & ~needs.of_checks, input) ||
                                              !updates_in_place(op, input, output));
        if (sources)
            *(spoils ? &out->spoiled : &out->unchanged) |= 1U << output;
        out->skips &= spoils;
    }
}

void cairn_find_taint(const cairn_op *op, cairn_taint *out) {
    uint32_t invalid = 0;
    uint32_t partly = 0;
    out->skips = out->mutes_checks = false;
    out->spoiled = out->unchanged = 0;
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_operand *operand = &op->operands[i];
        if (!(operand->access & CAIRN_READ))
            continue;
        cairn_coverage found = cairn_find_invalid(&operand->tensor, out->cause);
        out->skips |= found != CAIRN_COVERS_NONE;
        invalid |= (uint32_t)(found != CAIRN_COVERS_NONE) << i % MASK_BITS;
        partly |= (uint32_t)(found == CAIRN_COVERS_SOME) << i % MASK_BITS;
    }
    if (out->skips && !cairn_op_is(op, CAIRN_IS_OPAQUE))
        spread(op, invalid, partly, out);
}

/* Returns whether it is host memory, where a mark would protect nobody and go stale. */
static bool spoil(const cairn_operand *operand, const char *cause) {
    const cairn_buffer *buffer = operand->tensor.buffer;
    if (!(operand->access & CAIRN_WRITE) || !buffer)
        return false;
    if (buffer->home == CAIRN_HOME_DEVICE)
        cairn_mark_invalid(&operand->tensor, cause);
    return buffer->home != CAIRN_HOME_DEVICE;
}

cairn_status cairn_apply_taint(const cairn_op *op, const cairn_taint *taint) {
    if (!taint->skips && !(taint->spoiled | taint->unchanged)) {
        cairn_mark_written(op->operands, op->operand_count);
        return CAIRN_OK;
    }
    bool on_host = false;
    for (int i = 0; i < op->operand_count; i++) {
        cairn_operand operand = op->operands[i];
        if (has(taint->unchanged, i))
            operand.access = CAIRN_READ_WRITE;
        if (taint->skips || has(taint->spoiled, i))
            on_host |= spoil(&operand, taint->cause);
        else
            cairn_mark_written(&operand, 1);
    }
    return on_host ? cairn_fail_invalid_read(taint->cause) : CAIRN_OK;
}

void cairn_apply_failure(const cairn_op *op, cairn_status status) {
    uint32_t spared = 0;
    for (int i = 0; cairn_is_failed_check(op, status) && i < op->kernel.program->length; i++) {
        const cairn_instruction *instruction = &op->kernel.program->instructions[i];
        spared |= instruction->survives_checks ? 1U << instruction->number : 0;
    }
    for (int i = 0; i < op->operand_count; i++) {
        if (!has(spared, i))
            spoil(&op->operands[i], cairn_last_error());
    }
}
