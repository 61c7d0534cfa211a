/* Cross entropy, from logits or from log probabilities. */
#include "cairn/index.h"
#include "cairn/nn.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

enum { OUT, TARGET, IGNORED, OWN };
enum { CLASS_AXIS = 1 };

static const char name[] = "cross_entropy";
static const cairn_failure bad_target = {CAIRN_OUT_OF_RANGE,
                                         "a target is out of bounds for the number of classes"};

static cairn_ssa counts(cairn_writer *w) {
    return unequal(w, raw(w, TARGET), raw(w, IGNORED));
}

static void write_safe_targets(cairn_writer *w) {
    w->type = CAIRN_I64;
    put(w, OUT, choose(w, counts(w), get(w, TARGET), number(w, 0)));
}

/* The log of the row's sum of exponentials, less its largest logit, which goes to *peak. */
static cairn_ssa log_total(cairn_writer *w, cairn_ssa logits, cairn_ssa *peak) {
    *peak = working(w, reduce_row(w, CAIRN_REDUCE_MAX, logits));
    cairn_ssa total = row_sum(w, unary(w, CAIRN_P_EXP, minus(w, logits, *peak)));
    return unary(w, CAIRN_P_LOG, working(w, total));
}

static void write_log_probability(cairn_writer *w) {
    enum { LOGITS = 1, PICKED };
    work_like(w, LOGITS);
    cairn_ssa peak = 0;
    cairn_ssa rest = log_total(w, get(w, LOGITS), &peak);
    put(w, OUT, minus(w, minus(w, get(w, PICKED), peak), rest));
}

static void write_loss(cairn_writer *w) {
    enum { PICKED = OWN, WEIGHT, TOTAL_WEIGHT };
    work_like(w, PICKED);
    cairn_ssa weight = has(w, WEIGHT) ? get(w, WEIGHT) : number(w, 1);
    cairn_ssa loss = unary(w, CAIRN_P_NEG, times(w, get(w, PICKED), weight));
    loss = choose(w, counts(w), loss, number(w, 0));
    cairn_ssa total = row_sum(w, choose(w, counts(w), weight, number(w, 0)));
    put(w, TOTAL_WEIGHT, total);
    if (variant(w) != CAIRN_LOSS_NONE)
        loss = row_sum(w, loss);
    put(w, OUT, variant(w) == CAIRN_LOSS_MEAN ? over(w, loss, total) : loss);
}

static void write_gradient(cairn_writer *w) {
    enum { GRAD = OWN, TOTAL_WEIGHT, WEIGHTS, LOGITS, CLASS, CLASSES };
    work_like(w, OUT);
    cairn_ssa target = raw(w, TARGET);
    cairn_ssa in_range =
        both(w, at_most(w, number_like(w, target, 0), target), less(w, target, raw(w, CLASSES)));
    require(w, either(w, in_range, equal(w, target, raw(w, IGNORED))), &bad_target);
    cairn_ssa grad =
        has(w, TOTAL_WEIGHT) ? over(w, get(w, GRAD), get(w, TOTAL_WEIGHT)) : get(w, GRAD);
    cairn_ssa hit = equal(w, raw(w, CLASS), target);
    if (has(w, WEIGHTS))
        grad =
            times(w, grad, working(w, row_sum(w, choose(w, hit, get(w, WEIGHTS), number(w, 0)))));
    grad = choose(w, counts(w), grad, number(w, 0));
    cairn_ssa result = choose(w, hit, minus(w, number(w, 0), grad), number(w, 0));
    if (has(w, LOGITS)) {
        cairn_ssa peak = 0;
        cairn_ssa rest = log_total(w, get(w, LOGITS), &peak);
        cairn_ssa share = unary(w, CAIRN_P_EXP, minus(w, minus(w, get(w, LOGITS), peak), rest));
        result = times_plus(w, share, grad, result);
    }
    put(w, OUT, result);
}

static cairn_status check(const cairn_cross_entropy *entropy, const cairn_tensor *loss) {
    CAIRN_REQUIRE(entropy, "%s: the description is NULL", name);
    CAIRN_CHECK_TENSORS(name, loss, entropy->input, entropy->target, entropy->total_weight);
    CAIRN_CHECK_OPTIONAL(name, entropy->weight);
    const int64_t *shape = entropy->input->shape;
    CAIRN_REQUIRE((unsigned)entropy->reduction <= CAIRN_LOSS_SUM, "%s: %d is not a reduction", name,
                  (int)entropy->reduction);
    CAIRN_REQUIRE(entropy->input->rank == 2 && shape[CLASS_AXIS] > 0,
                  "%s: the input should be [rows, classes], not %s", name,
                  CAIRN_SHAPE_OF(entropy->input));
    CAIRN_REQUIRE(entropy->target->dtype == CAIRN_INT64, "%s: the target should be int64", name);
    CAIRN_TRY(cairn_check_float(name, entropy->input));
    CAIRN_TRY(cairn_check_float(name, loss));
    CAIRN_TRY(cairn_check_shaped(name, entropy->target, 1, shape));
    CAIRN_TRY(cairn_check_shaped(name, entropy->weight, 1, shape + CLASS_AXIS));
    CAIRN_TRY(cairn_check_shaped(name, entropy->total_weight, 0, shape));
    return cairn_check_shaped(name, loss, entropy->reduction == CAIRN_LOSS_NONE, shape);
}

/* A vector with one element a row, as a column. */
static cairn_tensor column_of(const cairn_tensor *view) {
    return view->rank == 0 ? *view : cairn_view_unsqueezed(view, CLASS_AXIS);
}

static void add_targets(cairn_kernel *kernel, const cairn_cross_entropy *entropy) {
    cairn_tensor target = column_of(entropy->target);
    cairn_kernel_input(kernel, &target);
    cairn_kernel_integer(kernel, entropy->ignore_index);
}

/* Replaces each row's picked logit with its log probability. */
static cairn_status normalise(cairn_stream *stream, const cairn_tensor *logits,
                              cairn_tensor *picked, cairn_scratch *scratch) {
    cairn_tensor result;
    cairn_dtype dtype = cairn_type_dtype(cairn_dtype_type(logits->dtype));
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, dtype, 2, picked->shape, &result));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_log_probability, 0, logits, 1U << CLASS_AXIS);
    cairn_kernel_output(&kernel, &result, CAIRN_PER_ROW);
    cairn_kernel_input(&kernel, logits);
    cairn_kernel_input(&kernel, picked);
    *picked = result;
    return cairn_kernel_launch(&kernel, stream, NULL);
}

static cairn_status forward(cairn_stream *stream, const cairn_tensor *loss,
                            const cairn_cross_entropy *entropy, cairn_scratch *scratch) {
    const int64_t column[] = {entropy->input->shape[0], 1};
    cairn_tensor targets;
    cairn_tensor picked;
    cairn_tensor weights;
    cairn_kernel kernel;
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, CAIRN_INT64, 2, column, &targets));
    cairn_kernel_begin(&kernel, name, write_safe_targets, 0, &targets, 0);
    cairn_kernel_output(&kernel, &targets, CAIRN_PER_POINT);
    add_targets(&kernel, entropy);
    CAIRN_TRY(cairn_kernel_launch(&kernel, stream, NULL));

    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, entropy->input->dtype, 2, column, &picked));
    CAIRN_TRY(cairn_gather(stream, &picked, entropy->input, CLASS_AXIS, &targets, 0));
    if (!entropy->is_log_probability)
        CAIRN_TRY(normalise(stream, entropy->input, &picked, scratch));
    if (entropy->weight) {
        CAIRN_TRY(
            cairn_scratch_tensor(scratch, stream, entropy->weight->dtype, 2, column, &weights));
        CAIRN_TRY(cairn_take(stream, &weights, entropy->weight, 0, &targets, 1, 0));
    }

    cairn_tensor out = column_of(loss);
    cairn_kernel_begin(&kernel, name, write_loss, entropy->reduction, &picked, 3);
    cairn_kernel_output(&kernel, &out, loss->rank ? CAIRN_PER_POINT : CAIRN_PER_ROW);
    add_targets(&kernel, entropy);
    cairn_kernel_input(&kernel, &picked);
    cairn_kernel_input(&kernel, entropy->weight ? &weights : NULL);
    cairn_kernel_output(&kernel, entropy->total_weight, CAIRN_PER_ROW);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_cross_entropy_forward(cairn_stream *stream, const cairn_tensor *loss,
                                         const cairn_cross_entropy *entropy) {
    CAIRN_TRY(check(entropy, loss));
    cairn_scratch scratch = {0};
    const char *label = cairn_set_op_label(cairn_op_label_or(name));
    cairn_status status = forward(stream, loss, entropy, &scratch);
    cairn_set_op_label(label);
    return cairn_scratch_end(&scratch, status);
}

cairn_status cairn_cross_entropy_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                          const cairn_tensor *grad_loss,
                                          const cairn_cross_entropy *entropy) {
    CAIRN_TRY(check(entropy, grad_loss));
    CAIRN_CHECK_TENSORS(name, grad_input);
    CAIRN_TRY(cairn_check_float(name, grad_input));
    cairn_tensor grad = column_of(grad_loss);
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "cross_entropy_backward", write_gradient, 0, entropy->input,
                       1U << CLASS_AXIS);
    cairn_kernel_output(&kernel, grad_input, CAIRN_PER_POINT);
    add_targets(&kernel, entropy);
    cairn_kernel_input(&kernel, &grad);
    cairn_kernel_input(&kernel,
                       entropy->reduction == CAIRN_LOSS_MEAN ? entropy->total_weight : NULL);
    cairn_kernel_input(&kernel, entropy->weight);
    cairn_kernel_input(&kernel, entropy->is_log_probability ? NULL : entropy->input);
    cairn_kernel_counter(&kernel, 1U << CLASS_AXIS);
    cairn_kernel_integer(&kernel, entropy->input->shape[CLASS_AXIS]);
    return cairn_kernel_launch(&kernel, stream, NULL);
}
