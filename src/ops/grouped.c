/* Grouped matmuls. Their ops read the groups' bounds when they run, so a graph replays with new
 * groups, and the pager loads only the weights of those that have rows. */
#include "ops/grouped.h"

#include <string.h>

#include "cairn/elementwise.h"
#include "cairn/matmul.h"
#include "ops/checks.h"
#include "ops/launch.h"

static const char name[] = "grouped_matmul";

cairn_status cairn_check_ends_and_output(const cairn_tensor *ends, const cairn_tensor *out) {
    CAIRN_REQUIRE(ends->rank == 1 && (ends->dtype == CAIRN_INT64 || ends->dtype == CAIRN_INT32),
                  "%s: the groups' ends should be one row of int64 or int32, not %s %s", name,
                  cairn_dtype_name(ends->dtype), CAIRN_SHAPE_OF(ends));
    CAIRN_REQUIRE(ends->shape[0] <= CAIRN_MAX_GROUPS, "%s: there may be %d groups at most", name,
                  CAIRN_MAX_GROUPS);
    return cairn_check_writable(name, out);
}

static cairn_status check_dtypes(const cairn_tensor *out, const cairn_tensor *a,
                                 const cairn_tensor *b) {
    const bool is_exact = out->dtype == CAIRN_INT32;
    cairn_dtype wanted = out->dtype == CAIRN_FLOAT32 ? a->dtype : out->dtype;
    wanted = is_exact ? CAIRN_INT8 : wanted;
    CAIRN_REQUIRE(a->dtype == wanted && b->dtype == wanted, "%s: every factor should be %s", name,
                  cairn_dtype_name(wanted));
    return is_exact ? CAIRN_OK : cairn_check_factor(name, wanted);
}

cairn_status cairn_make_bounds(cairn_stream *stream, cairn_scratch *scratch,
                               const cairn_tensor *ends, cairn_tensor *bounds) {
    cairn_tensor rest;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, 1, (int64_t[]){ends->shape[0] + 1},
                                   bounds));
    CAIRN_TRY(cairn_fill(stream, bounds, cairn_integer_value(0)));
    CAIRN_TRY(cairn_tensor_slice(bounds, 0, 1, ends->shape[0], &rest));
    return cairn_copy(stream, &rest, ends);
}

static cairn_status launch(cairn_stream *stream, cairn_operand operands[CAIRN_GROUP_OPERANDS],
                           bool bounds_k) {
    const bool is_exact = operands[CAIRN_MATMUL_A].tensor.dtype == CAIRN_INT8;
    cairn_op op = {.opcode = CAIRN_OP_GROUP_MATMUL,
                   .name = name,
                   .operands = operands,
                   .operand_count = CAIRN_GROUP_OPERANDS,
                   .matmul = {.alpha = 1,
                              .beta = 1,
                              .fixed_order = !is_exact && !cairn_strides_may_matter(),
                              .bounds_k = bounds_k}};
    return cairn_launch(stream, &op, NULL);
}

static cairn_status check_group(const cairn_tensor *out, const cairn_tensor *a,
                                const cairn_tensor *weight, const cairn_tensor *bias) {
    CAIRN_CHECK_TENSORS(name, weight);
    CAIRN_CHECK_OPTIONAL(name, bias);
    CAIRN_TRY(cairn_check_shaped(name, weight, 2, (int64_t[]){a->shape[1], out->shape[1]}));
    CAIRN_TRY(cairn_check_shaped(name, bias, 1, &out->shape[1]));
    CAIRN_TRY(check_dtypes(out, a, weight));
    CAIRN_REQUIRE(!bias || bias->dtype == out->dtype, "%s: every bias should be %s", name,
                  cairn_dtype_name(out->dtype));
    CAIRN_REQUIRE(!cairn_views_may_overlap(out, a) && !cairn_views_may_overlap(out, weight) &&
                      !(bias && cairn_views_may_overlap(out, bias)),
                  "%s: the output overlaps an input", name);
    return CAIRN_OK;
}

/* How many of the tensors, from the first on, lie alike and evenly spaced in one buffer. */
static int64_t count_stacked(const cairn_tensor *each, int64_t most) {
    int64_t count = 1;
    while (count < most && each[count].buffer == each->buffer &&
           each[count].offset - each[count - 1].offset == each[1].offset - each->offset &&
           memcmp(each[count].strides, each->strides, (size_t)each->rank * sizeof(int64_t)) == 0)
        count++;
    return count;
}

static cairn_operand stack_of(const cairn_tensor *each, int64_t count) {
    cairn_tensor stack = cairn_view_unsqueezed(each, 0);
    stack.shape[0] = count;
    stack.strides[0] = count > 1 ? each[1].offset - each->offset : 0;
    return (cairn_operand){stack, CAIRN_READ};
}

/* Weights that are slices of one tensor take one op. */
static cairn_status multiply_by_rows(cairn_stream *stream, const cairn_tensor *out,
                                     const cairn_tensor *a, const cairn_tensor *weights,
                                     const cairn_tensor *biases, const cairn_tensor *bounds) {
    CAIRN_TRY(cairn_fill(stream, out, cairn_integer_value(0)));
    for (int64_t first = 0, count = 0; first + 1 < bounds->shape[0]; first += count) {
        count = count_stacked(&weights[first], bounds->shape[0] - 1 - first);
        count = biases ? count_stacked(&biases[first], count) : count;
        cairn_operand operands[CAIRN_GROUP_OPERANDS] = {
            [CAIRN_MATMUL_OUT] = cairn_operand_of(out, CAIRN_READ_WRITE),
            [CAIRN_MATMUL_A] = cairn_operand_of(a, CAIRN_READ),
            [CAIRN_MATMUL_B] = stack_of(&weights[first], count),
            [CAIRN_GROUP_BOUNDS].access = CAIRN_READ};
        if (biases)
            operands[CAIRN_MATMUL_BIAS] = stack_of(&biases[first], count);
        CAIRN_TRY(
            cairn_tensor_slice(bounds, 0, first, count + 1, &operands[CAIRN_GROUP_BOUNDS].tensor));
        CAIRN_TRY(launch(stream, operands, false));
    }
    return CAIRN_OK;
}

cairn_status cairn_grouped_matmul(cairn_stream *stream, const cairn_tensor *out,
                                  const cairn_tensor *a, const cairn_tensor *weights,
                                  const cairn_tensor *biases, const cairn_tensor *ends) {
    CAIRN_CHECK_TENSORS(name, out, a, ends);
    CAIRN_REQUIRE(weights, "%s: the weights are NULL", name);
    CAIRN_TRY(cairn_check_ends_and_output(ends, out));
    if (out->dtype != CAIRN_INT32 || a->dtype != CAIRN_INT8)
        CAIRN_TRY(cairn_check_factor(name, out->dtype));
    CAIRN_REQUIRE(out->rank == 2 && a->rank == 2 && a->shape[0] == out->shape[0],
                  "%s: %s and %s should be matrices with as many rows", name, CAIRN_SHAPE_OF(a),
                  CAIRN_SHAPE_OF(out));
    for (int64_t group = 0; group < ends->shape[0]; group++)
        CAIRN_TRY(check_group(out, a, &weights[group], biases ? &biases[group] : NULL));
    cairn_scratch scratch = {0};
    cairn_tensor bounds;
    cairn_status status = cairn_make_bounds(stream, &scratch, ends, &bounds);
    if (status == CAIRN_OK)
        status = multiply_by_rows(stream, out, a, weights, biases, &bounds);
    return cairn_scratch_end(&scratch, status);
}

cairn_status cairn_grouped_matmul_by_depth(cairn_stream *stream, const cairn_tensor *out,
                                           const cairn_tensor *a, const cairn_tensor *b,
                                           const cairn_tensor *ends) {
    CAIRN_CHECK_TENSORS(name, out, a, b, ends);
    CAIRN_TRY(cairn_check_ends_and_output(ends, out));
    CAIRN_TRY(cairn_check_factor(name, out->dtype));
    CAIRN_REQUIRE(a->rank == 2 && b->rank == 2, "%s: %s and %s should be matrices", name,
                  CAIRN_SHAPE_OF(a), CAIRN_SHAPE_OF(b));
    CAIRN_TRY(
        cairn_check_shaped(name, out, 3, (int64_t[]){ends->shape[0], a->shape[0], b->shape[1]}));
    CAIRN_REQUIRE(!cairn_views_may_overlap(out, a) && !cairn_views_may_overlap(out, b),
                  "%s: the output overlaps an input", name);
    cairn_scratch scratch = {0};
    cairn_tensor bounds;
    cairn_status status = cairn_make_bounds(stream, &scratch, ends, &bounds);
    if (status == CAIRN_OK && ends->shape[0] > 0) {
        cairn_operand operands[CAIRN_GROUP_OPERANDS] = {
            [CAIRN_MATMUL_OUT] = cairn_operand_of(out, CAIRN_WRITE),
            [CAIRN_MATMUL_A] = cairn_operand_of(a, CAIRN_READ),
            [CAIRN_MATMUL_B] = cairn_operand_of(b, CAIRN_READ),
            [CAIRN_GROUP_BOUNDS] = cairn_operand_of(&bounds, CAIRN_READ)};
        status = launch(stream, operands, true);
    }
    return cairn_scratch_end(&scratch, status);
}
