#include "model/audit.h"

#include <string.h>

#include "ir/quantized.h"
#include "model/audit_parts.h"
#include "model/records.h"
#include "ops/grouped.h"
#include "ops/launch.h"

static cairn_status audit_matmul(const cairn_op *op) {
    const cairn_matmul_attributes *own = &op->matmul;
    const bool has_bias = cairn_op_has(op, CAIRN_MATMUL_BIAS);
    const bool is_exact = cairn_op_tensor(op, CAIRN_MATMUL_A)->dtype == CAIRN_INT8;
    CAIRN_REQUIRE(own->path == 0 && !own->is_transposed && !own->is_member,
                  "%s: it makes choices that are the executor's", op->name);
    if (op->opcode == CAIRN_OP_GROUP_MATMUL) {
        CAIRN_REQUIRE(own->alpha == 1 && own->beta == 1, "%s: groups take an alpha and a beta of 1",
                      op->name);
        CAIRN_REQUIRE(!is_exact || (!own->bounds_k && !own->fixed_order),
                      "%s: groups of int8 factors divide rows, and take no order", op->name);
        return CAIRN_OK;
    }
    CAIRN_REQUIRE(!own->bounds_k, "%s: it has no groups to bound K", op->name);
    CAIRN_REQUIRE(!is_exact ||
                      (own->alpha == 1 && (!has_bias || own->beta == 1) && !own->fixed_order),
                  "%s: int8 factors need an alpha and a beta of 1, and take no order", op->name);
    return CAIRN_OK;
}

/* A row of activations is an array of records. */
static cairn_status require_records(const cairn_op *op, int operand) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    CAIRN_REQUIRE(view->rank == 2 && view->strides[1] == 1 && view->strides[0] == view->shape[1],
                  "%s: quantised activations should be a row-major matrix", op->name);
    return CAIRN_OK;
}

static cairn_status audit_activations(const cairn_op *op) {
    const cairn_quantized_attributes *own = &op->quantized;
    const cairn_tensor *source = cairn_op_tensor(op, CAIRN_PACK_SOURCE);
    const cairn_weight_format kind = {
        .bits = own->format.bits, .group = CAIRN_CHUNK, .scale_dtype = CAIRN_FLOAT32};
    CAIRN_TRY(cairn_check_weight_format(op->name, &kind, own->rows, own->columns));
    CAIRN_REQUIRE(own->format.group == 0 && own->format.subgroup == 0,
                  "%s: activations have no groups", op->name);
    CAIRN_REQUIRE(source->rank == 2 && source->shape[1] == own->columns,
                  "%s: the input's shape %s does not fit the weight", op->name,
                  CAIRN_SHAPE_OF(source));
    return require_records(op, CAIRN_PACK_OUT);
}

static cairn_status audit_quantized_matmul(const cairn_op *op) {
    const cairn_quantized_attributes *own = &op->quantized;
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    CAIRN_TRY(cairn_check_weight_format(op->name, &own->format, own->rows, own->columns));
    CAIRN_REQUIRE(own->columns > 0 && out->rank == 2 && out->shape[1] == own->rows,
                  "%s: the output's shape %s does not fit the weight", op->name,
                  CAIRN_SHAPE_OF(out));
    return require_records(op, CAIRN_MATMUL_A);
}

static cairn_status audit_dequantize(const cairn_op *op) {
    CAIRN_REQUIRE(op->quantized.columns > 0 || cairn_op_has(op, CAIRN_DEQUANTIZE_INDICES),
                  "%s: the weight has no columns", op->name);
    return CAIRN_OK;
}

static cairn_status audit_attention(const cairn_op *op) {
    enum { PHILOX_GROUP = 64 };
    const cairn_attention_attributes *own = &op->attention;
    const cairn_tensor *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY);
    const cairn_tensor *key = cairn_op_tensor(op, CAIRN_ATTENTION_KEY);
    CAIRN_REQUIRE(query->rank == 4 && key->rank == 4, "%s: the query and key need four axes",
                  op->name);
    CAIRN_REQUIRE(cairn_is_within(own->diagonal, -CAIRN_MAX_ELEMENTS, CAIRN_MAX_ELEMENTS),
                  "%s: the diagonal is too far out", op->name);
    const uint64_t *steps = own->score_steps;
    CAIRN_REQUIRE(!own->is_blocked && own->first_score == 0 &&
                      steps[2] == (uint64_t)cairn_round_up(key->shape[2], PHILOX_GROUP) &&
                      steps[1] == steps[2] * (uint64_t)query->shape[2] &&
                      steps[0] == steps[1] * (uint64_t)query->shape[1],
                  "%s: its scores are not numbered as a whole op's are", op->name);
    return CAIRN_OK;
}

/* Each of the table's axes is picked along or followed, once. One that is neither could be empty.
 */
static cairn_status audit_indexed(const cairn_op *op) {
    const cairn_indexed_attributes *own = &op->indexed;
    const int rank = cairn_op_tensor(op, CAIRN_INDEXED_TABLE)->rank;
    const int picks = op->operand_count - CAIRN_INDEXED_FIRST_INDEX;
    CAIRN_REQUIRE(cairn_is_within(own->first_axis, 0, rank - picks),
                  "%s: %d indices from axis %d on do not fit %d axes", op->name, picks,
                  own->first_axis, rank);
    CAIRN_REQUIRE(op->opcode == CAIRN_OP_SCATTER || !own->accumulate,
                  "%s: a gather cannot accumulate", op->name);
    int next = own->first_axis == 0 ? picks : 0;
    for (int axis = 0; axis < cairn_op_tensor(op, CAIRN_INDEXED_LIST)->rank; axis++) {
        if (own->follows[axis] == -1)
            continue;
        CAIRN_REQUIRE(own->follows[axis] == next && next < rank,
                      "%s: axis %d cannot follow the table's axis %d", op->name, axis,
                      own->follows[axis]);
        next += next + 1 == own->first_axis ? 1 + picks : 1;
    }
    CAIRN_REQUIRE(next == rank, "%s: nothing walks the table's axis %d", op->name, next);
    return CAIRN_OK;
}

static cairn_status audit_line(const cairn_op *op) {
    const cairn_reducer reducer = op->line.reducer;
    CAIRN_REQUIRE(op->opcode != CAIRN_OP_SCAN || reducer == CAIRN_REDUCE_SUM ||
                      reducer == CAIRN_REDUCE_PRODUCT,
                  "%s: a scan sums or multiplies", op->name);
    return CAIRN_OK;
}

/* `operands` has a letter for each: r is read, w is written and u is both. A capital may be left
 * out, and - always is. A final + repeats the last one. */
static const struct {
    const char *operands;
    cairn_status (*audit)(const cairn_op *op);
} forms[CAIRN_OPCODE_COUNT] = {
    [CAIRN_OP_MATMUL] = {"wrrR", audit_matmul},
    [CAIRN_OP_GROUP_MATMUL] = {"urrRr", audit_matmul},
    [CAIRN_OP_CONVOLUTION] = {"wrrR", cairn_audit_convolution},
    [CAIRN_OP_DEQUANTIZE] = {"wrR", audit_dequantize},
    [CAIRN_OP_QUANTIZE_ACTIVATIONS] = {"wr", audit_activations},
    [CAIRN_OP_QUANTIZED_MATMUL] = {"wrrR", audit_quantized_matmul},
    [CAIRN_OP_QUANTIZED_GROUP_MATMUL] = {"urr-r", audit_quantized_matmul},
    [CAIRN_OP_ATTENTION] = {"rrrRwWWW", audit_attention},
    [CAIRN_OP_GATHER] = {"rwr+", audit_indexed},
    [CAIRN_OP_SCATTER] = {"urr+", audit_indexed},
    [CAIRN_OP_SCAN] = {"rw-", audit_line},
    [CAIRN_OP_SORT] = {"rWW", audit_line},
    [CAIRN_OP_SEARCH] = {"rrw", audit_line},
    [CAIRN_OP_RESAMPLE] = {"wrW", cairn_audit_resample},
};

/* Validators and executors look at an operand that is left out as at a tensor with no axes. */
static bool fits_letter(const cairn_operand *operand, char letter) {
    if (operand->access == CAIRN_UNTOUCHED)
        return strchr("RW-", letter) && operand->tensor.rank == 0 && operand->tensor.offset == 0 &&
               cairn_dtype_is_known(operand->tensor.dtype);
    return strchr(operand->access == CAIRN_READ         ? "rR"
                  : operand->access == CAIRN_WRITE      ? "wW"
                  : operand->access == CAIRN_READ_WRITE ? "u"
                                                        : "",
                  letter);
}

static cairn_status audit_accesses(const cairn_op *op, const char *letters) {
    const int count = (int)strcspn(letters, "+");
    CAIRN_REQUIRE(cairn_is_within(op->operand_count, count,
                                  letters[count] ? count - 1 + CAIRN_MAX_RANK : count),
                  "%s: it cannot have %d operands", op->name, op->operand_count);
    for (int i = 0; i < op->operand_count; i++)
        CAIRN_REQUIRE(fits_letter(&op->operands[i], letters[cairn_min(i, count - 1)]),
                      "%s: operand %d has the wrong access", op->name, i);
    return CAIRN_OK;
}

static cairn_status audit_by_opcode(const cairn_op *op) {
    if (op->opcode == CAIRN_OP_KERNEL)
        return cairn_audit_kernel(op);
    CAIRN_REQUIRE(cairn_op_can_be_saved(op), "%s: a model file cannot hold this %s op", op->name,
                  cairn_info_of(op)->name);
    const bool bounds_k = op->opcode == CAIRN_OP_GROUP_MATMUL && op->matmul.bounds_k;
    CAIRN_TRY(audit_accesses(op, bounds_k ? "wrr-r" : forms[op->opcode].operands));
    return forms[op->opcode].audit(op);
}

/* A launch copies aside an input that an output would clobber. */
static cairn_status audit_overlaps(const cairn_op *op) {
    for (int read = 0; read < op->operand_count; read++)
        for (int written = 0; written < op->operand_count; written++)
            CAIRN_REQUIRE(op->operands[read].access != CAIRN_READ ||
                              !(op->operands[written].access & CAIRN_WRITE) ||
                              !cairn_views_may_overlap(cairn_op_tensor(op, read),
                                                       cairn_op_tensor(op, written)) ||
                              cairn_op_tolerates_overlap(op, read, written),
                          "%s: operand %d overlaps the output, operand %d", op->name, read,
                          written);
    return CAIRN_OK;
}

cairn_status cairn_audit_op(const cairn_op *op) {
    CAIRN_TRY(audit_by_opcode(op));
    /* Validation takes a sort's shape from one of its outputs. */
    CAIRN_REQUIRE(!cairn_op_does_nothing(op), "%s: it does nothing", op->name);
    CAIRN_TRY(cairn_op_validate(op));
    CAIRN_REQUIRE(!cairn_op_is(op, CAIRN_HAS_GROUPS) || cairn_group_count(op) <= CAIRN_MAX_GROUPS,
                  "%s: there may be %d groups at most", op->name, CAIRN_MAX_GROUPS);
    return audit_overlaps(op);
}
