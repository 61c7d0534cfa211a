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

/* The variant says whether the only class is the target's. */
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
        grad = times(w, grad,
                     variant(w)
                         ? get(w, WEIGHTS)
                         : working(w, row_sum(w, choose(w, hit, get(w, WEIGHTS), number(w, 0)))));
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
    CAIRN_REQUIRE(entropy->input->rank > CLASS_AXIS && shape[CLASS_AXIS] > 0,
                  "%s: the input should be [rows, classes] and any other axes, not %s", name,
                  CAIRN_SHAPE_OF(entropy->input));
    CAIRN_REQUIRE(entropy->target->dtype == CAIRN_INT64, "%s: the target should be int64", name);
    CAIRN_TRY(cairn_check_float(name, entropy->input));
    CAIRN_TRY(cairn_check_float(name, loss));
    const int target_rank = entropy->input->rank - 1;
    int64_t target_shape[CAIRN_MAX_RANK];
    for (int axis = 0; axis < target_rank; axis++)
        target_shape[axis] = shape[axis + (axis >= CLASS_AXIS)];
    CAIRN_TRY(cairn_check_shaped(name, entropy->target, target_rank, target_shape));
    CAIRN_TRY(cairn_check_shaped(name, entropy->weight, 1, shape + CLASS_AXIS));
    CAIRN_TRY(cairn_check_shaped(name, entropy->total_weight, 0, shape));
    return cairn_check_shaped(name, loss, entropy->reduction == CAIRN_LOSS_NONE ? target_rank : 0,
                              target_shape);
}

/* Gives a class axis to a tensor that has an element for each target. */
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
    CAIRN_TRY(cairn_scratch_tensor(scratch, stream, dtype, picked->rank, picked->shape, &result));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_log_probability, 0, logits, 1U << CLASS_AXIS);
    cairn_kernel_output(&kernel, &result, CAIRN_PER_ROW);
    cairn_kernel_input(&kernel, logits);
    cairn_kernel_input(&kernel, picked);
    *picked = result;
    return cairn_kernel_launch(&kernel, stream, NULL);
}

/* Temporaries with an element for each target, as columns. */
typedef struct picks {
    cairn_tensor classes; /* the targets, with 0 for those that are ignored */
    cairn_tensor weights; /* only if the classes have any */
} picks;

static cairn_status allocate_column(cairn_stream *stream, const cairn_cross_entropy *entropy,
                                    cairn_dtype dtype, cairn_tensor *out, cairn_scratch *scratch) {
    const cairn_tensor column = column_of(entropy->target);
    return cairn_scratch_tensor(scratch, stream, dtype, column.rank, column.shape, out);
}

static cairn_status pick_classes(cairn_stream *stream, const cairn_cross_entropy *entropy,
                                 picks *own, cairn_scratch *scratch) {
    cairn_kernel kernel;
    CAIRN_TRY(allocate_column(stream, entropy, CAIRN_INT64, &own->classes, scratch));
    cairn_kernel_begin(&kernel, name, write_safe_targets, 0, &own->classes, 0);
    cairn_kernel_output(&kernel, &own->classes, CAIRN_PER_POINT);
    add_targets(&kernel, entropy);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

static cairn_status pick_weights(cairn_stream *stream, const cairn_cross_entropy *entropy,
                                 picks *own, cairn_scratch *scratch) {
    if (!entropy->weight)
        return CAIRN_OK;
    CAIRN_TRY(allocate_column(stream, entropy, entropy->weight->dtype, &own->weights, scratch));
    return cairn_take(stream, &own->weights, entropy->weight, 0, &own->classes, 1, 0);
}

static cairn_status forward(cairn_stream *stream, const cairn_tensor *loss,
                            const cairn_cross_entropy *entropy, cairn_scratch *scratch) {
    picks own;
    cairn_tensor picked;
    CAIRN_TRY(pick_classes(stream, entropy, &own, scratch));
    CAIRN_TRY(allocate_column(stream, entropy, entropy->input->dtype, &picked, scratch));
    CAIRN_TRY(cairn_gather(stream, &picked, entropy->input, CLASS_AXIS, &own.classes, 0));
    if (!entropy->is_log_probability)
        CAIRN_TRY(normalise(stream, entropy->input, &picked, scratch));
    CAIRN_TRY(pick_weights(stream, entropy, &own, scratch));

    cairn_kernel kernel;
    cairn_tensor out = column_of(loss);
    cairn_kernel_begin(&kernel, name, write_loss, entropy->reduction, &picked,
                       (1U << picked.rank) - 1);
    cairn_kernel_output(&kernel, &out, loss->rank ? CAIRN_PER_POINT : CAIRN_PER_ROW);
    add_targets(&kernel, entropy);
    cairn_kernel_input(&kernel, &picked);
    cairn_kernel_input(&kernel, entropy->weight ? &own.weights : NULL);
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

/* Writes the gradient for every class, or with `own` only for each target's. */
static cairn_status differentiate(cairn_stream *stream, const cairn_tensor *out,
                                  const cairn_tensor *grad_loss, const cairn_cross_entropy *entropy,
                                  const picks *own) {
    cairn_tensor grad = column_of(grad_loss);
    cairn_tensor weights = {0};
    if (entropy->weight)
        weights = own ? own->weights : *entropy->weight;
    while (weights.rank < entropy->input->rank - CLASS_AXIS)
        weights = cairn_view_unsqueezed(&weights, weights.rank);
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "cross_entropy_backward", write_gradient, own != NULL,
                       own ? out : entropy->input, own ? 0 : 1U << CLASS_AXIS);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    add_targets(&kernel, entropy);
    cairn_kernel_input(&kernel, &grad);
    cairn_kernel_input(&kernel,
                       entropy->reduction == CAIRN_LOSS_MEAN ? entropy->total_weight : NULL);
    cairn_kernel_input(&kernel, entropy->weight ? &weights : NULL);
    cairn_kernel_input(&kernel, entropy->is_log_probability ? NULL : entropy->input);
    if (own)
        cairn_kernel_input(&kernel, &own->classes);
    else
        cairn_kernel_counter(&kernel, 1U << CLASS_AXIS);
    cairn_kernel_integer(&kernel, entropy->input->shape[CLASS_AXIS]);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

/* An image's classes are far apart, so a kernel that runs along them is slow. Only the target's log
 * probability has a gradient, and that can be put in its place. */
static cairn_status scatter_gradient(cairn_stream *stream, const cairn_tensor *grad_input,
                                     const cairn_tensor *grad_loss,
                                     const cairn_cross_entropy *entropy, cairn_scratch *scratch) {
    picks own;
    cairn_tensor grads;
    CAIRN_TRY(cairn_check_shaped(name, grad_input, entropy->input->rank, entropy->input->shape));
    CAIRN_TRY(pick_classes(stream, entropy, &own, scratch));
    CAIRN_TRY(pick_weights(stream, entropy, &own, scratch));
    CAIRN_TRY(allocate_column(stream, entropy, grad_input->dtype, &grads, scratch));
    CAIRN_TRY(differentiate(stream, &grads, grad_loss, entropy, &own));
    CAIRN_TRY(cairn_fill(stream, grad_input, cairn_integer_value(0)));
    return cairn_scatter(stream, grad_input, &grads, CLASS_AXIS, &own.classes, 0);
}

cairn_status cairn_cross_entropy_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                          const cairn_tensor *grad_loss,
                                          const cairn_cross_entropy *entropy) {
    CAIRN_TRY(check(entropy, grad_loss));
    CAIRN_CHECK_TENSORS(name, grad_input);
    CAIRN_TRY(cairn_check_float(name, grad_input));
    if (entropy->input->rank == 2 || !entropy->is_log_probability)
        return differentiate(stream, grad_input, grad_loss, entropy, NULL);
    cairn_scratch scratch = {0};
    const char *label = cairn_set_op_label(cairn_op_label_or("cross_entropy_backward"));
    cairn_status status = scatter_gradient(stream, grad_input, grad_loss, entropy, &scratch);
    cairn_set_op_label(label);
    return cairn_scratch_end(&scratch, status);
}
