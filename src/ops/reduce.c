/* Reductions, scans and sorts. */
#include "cairn/reduce.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"

enum { OUT, INPUT, COUNT, EXTRA };

static const char *const names[] = {
    [CAIRN_SUM] = "sum",       [CAIRN_PRODUCT] = "prod", [CAIRN_MEAN] = "mean",
    [CAIRN_MAX] = "max",       [CAIRN_MIN] = "min",      [CAIRN_ARGMAX] = "argmax",
    [CAIRN_ARGMIN] = "argmin", [CAIRN_ANY] = "any",      [CAIRN_ALL] = "all",
    [CAIRN_NORM_1] = "norm",   [CAIRN_NORM_2] = "norm",  [CAIRN_NORM_INF] = "norm"};

/* The first position that holds the extreme. A NaN is the extreme whenever there is one. */
static cairn_ssa position_of_extreme(cairn_writer *w, cairn_reducer how) {
    work_like(w, INPUT);
    cairn_ssa x = get(w, INPUT);
    cairn_ssa found = equal(w, x, working(w, reduce_row(w, how, x)));
    if (cairn_type_is_float(w->type))
        found = either(w, found, unequal(w, x, x));
    cairn_ssa none = cairn_build_integer(&w->builder, INT64_MAX, CAIRN_I64);
    return reduce_row(w, CAIRN_REDUCE_MIN, choose(w, found, raw(w, EXTRA), none));
}

static cairn_ssa reduced_value(cairn_writer *w, cairn_reduction reduction) {
    work_like(w, OUT);
    cairn_ssa given = raw(w, INPUT);
    cairn_ssa x = as_dtype(w, given, dtype_of(w, OUT));
    cairn_ssa count = 0;
    switch (reduction) {
    case CAIRN_SUM:
        return row_sum(w, x);
    case CAIRN_PRODUCT:
        return reduce_row(w, CAIRN_REDUCE_PRODUCT, x);
    case CAIRN_MEAN:
        return row_mean(w, x, COUNT);
    case CAIRN_MAX:
    case CAIRN_MIN:
        return reduce_row(w, reduction == CAIRN_MAX ? CAIRN_REDUCE_MAX : CAIRN_REDUCE_MIN, given);
    case CAIRN_ARGMAX:
    case CAIRN_ARGMIN:
        return position_of_extreme(w,
                                   reduction == CAIRN_ARGMAX ? CAIRN_REDUCE_MAX : CAIRN_REDUCE_MIN);
    case CAIRN_ANY:
        return truth(w, row_sum(w, truth(w, given)));
    case CAIRN_ALL:
        count = row_sum(w, equal(w, given, number_like(w, given, 0)));
        return equal(w, count, number_like(w, count, 0));
    case CAIRN_NORM_1:
        return row_sum(w, unary(w, CAIRN_P_ABS, x));
    case CAIRN_NORM_2:
        return unary(w, CAIRN_P_SQRT, row_sum(w, times(w, x, x)));
    default:
        return reduce_row(w, CAIRN_REDUCE_MAX, unary(w, CAIRN_P_ABS, x));
    }
}

static void write_reduction(cairn_writer *w) {
    put(w, OUT, reduced_value(w, (cairn_reduction)variant(w)));
}

/* Adds OUT, INPUT and COUNT, and gives the length of a row. */
static cairn_status begin_reduction(cairn_kernel *kernel, const char *name, cairn_recipe recipe,
                                    uint64_t choice, const cairn_tensor *out,
                                    const cairn_tensor *input, int64_t *length) {
    CAIRN_CHECK_TENSORS(name, out, input);
    uint32_t reduced = 0;
    *length = 1;
    CAIRN_REQUIRE(
        out->rank == input->rank && cairn_view_broadcasts_to(out, input->rank, input->shape),
        "%s: the shape %s does not reduce to %s", name, CAIRN_SHAPE_OF(input), CAIRN_SHAPE_OF(out));
    for (int axis = 0; axis < input->rank; axis++) {
        if (out->shape[axis] == 1) {
            reduced |= 1U << axis;
            *length *= input->shape[axis];
        }
    }
    cairn_kernel_begin(kernel, name, recipe, choice, input, reduced);
    cairn_kernel_output(kernel, out, CAIRN_PER_ROW);
    cairn_kernel_input(kernel, input);
    cairn_kernel_real(kernel, (double)*length);
    return CAIRN_OK;
}

cairn_status cairn_reduce(cairn_stream *stream, cairn_reduction reduction, const cairn_tensor *out,
                          const cairn_tensor *input) {
    CAIRN_REQUIRE((unsigned)reduction < CAIRN_LENGTH(names), "%d is not a reduction",
                  (int)reduction);
    const char *name = names[reduction];
    cairn_kernel kernel;
    int64_t length = 0;
    CAIRN_TRY(begin_reduction(&kernel, name, write_reduction, reduction, out, input, &length));
    bool finds = reduction == CAIRN_ARGMAX || reduction == CAIRN_ARGMIN;
    bool picks =
        finds || reduction == CAIRN_MAX || reduction == CAIRN_MIN || reduction == CAIRN_NORM_INF;
    CAIRN_REQUIRE(length > 0 || !picks, "%s: an empty axis has no extreme", name);
    CAIRN_REQUIRE(!finds || out->dtype == CAIRN_INT64, "%s: the output should be int64", name);
    if (reduction == CAIRN_MEAN || reduction >= CAIRN_NORM_1)
        CAIRN_TRY(cairn_check_float(name, out));
    if (finds)
        cairn_kernel_counter(&kernel, kernel.op.kernel.reduced);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

/* In float64, so that a large mean does not swallow a small spread. */
static void write_variance(cairn_writer *w) {
    w->type = CAIRN_F64;
    cairn_ssa x = get(w, INPUT);
    cairn_ssa deviation = minus(w, x, row_mean(w, x, COUNT));
    cairn_ssa variance = row_mean(w, times(w, deviation, deviation), EXTRA);
    put(w, OUT, variant(w) ? unary(w, CAIRN_P_SQRT, variance) : variance);
}

cairn_status cairn_variance(cairn_stream *stream, const cairn_tensor *out,
                            const cairn_tensor *input, double correction, bool root) {
    cairn_kernel kernel;
    int64_t length = 0;
    CAIRN_TRY(begin_reduction(&kernel, "variance", write_variance, root, out, input, &length));
    CAIRN_TRY(cairn_check_float("variance", out));
    cairn_kernel_real(&kernel, (double)length > correction ? (double)length - correction : 0);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

/* Moves `axis` to the end of each operand, where these ops expect it. */
static cairn_status launch_along(cairn_stream *stream, cairn_op *op, int axis) {
    for (int i = 0; i < op->operand_count; i++) {
        cairn_tensor *view = &op->operands[i].tensor;
        if (!cairn_op_has(op, i))
            continue;
        CAIRN_TRY(cairn_check_axis(op->name, view, axis));
        CAIRN_TRY(cairn_tensor_transpose(view, axis, view->rank - 1, view));
    }
    return cairn_launch(stream, op, NULL);
}

cairn_status cairn_scan(cairn_stream *stream, cairn_reduction reduction, const cairn_tensor *out,
                        const cairn_tensor *input, int axis) {
    CAIRN_REQUIRE(reduction == CAIRN_SUM || reduction == CAIRN_PRODUCT,
                  "scan: takes CAIRN_SUM or CAIRN_PRODUCT, not %d", (int)reduction);
    CAIRN_CHECK_TENSORS("scan", out, input);
    CAIRN_TRY(cairn_check_axis("scan", input, axis));
    CAIRN_TRY(cairn_check_shaped("scan", out, input->rank, input->shape));
    if (input->dtype != out->dtype) {
        CAIRN_TRY(cairn_copy(stream, out, input));
        input = out;
    }
    cairn_operand operands[CAIRN_LINE_OPERANDS] = {cairn_operand_of(input, CAIRN_READ),
                                                   cairn_operand_of(out, CAIRN_WRITE)};
    cairn_op op = {.opcode = CAIRN_OP_SCAN,
                   .name = "scan",
                   .operands = operands,
                   .operand_count = CAIRN_LINE_OPERANDS,
                   .line.reducer =
                       reduction == CAIRN_SUM ? CAIRN_REDUCE_SUM : CAIRN_REDUCE_PRODUCT};
    return launch_along(stream, &op, axis);
}

cairn_status cairn_sort(cairn_stream *stream, const cairn_tensor *values,
                        const cairn_tensor *indices, const cairn_tensor *input, int axis,
                        bool descending) {
    CAIRN_CHECK_TENSORS("sort", input, values ? values : indices);
    CAIRN_CHECK_OPTIONAL("sort", indices);
    cairn_operand operands[CAIRN_LINE_OPERANDS] = {cairn_operand_of(input, CAIRN_READ),
                                                   cairn_operand_of(values, CAIRN_WRITE),
                                                   cairn_operand_of(indices, CAIRN_WRITE)};
    cairn_op op = {.opcode = CAIRN_OP_SORT,
                   .name = "sort",
                   .operands = operands,
                   .operand_count = CAIRN_LINE_OPERANDS,
                   .line.descending = descending};
    return launch_along(stream, &op, axis);
}
