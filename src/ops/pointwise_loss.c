/* Losses that compare each element of the input with its own target. */
#include "cairn/nn.h"
#include "ops/checks.h"
#include "ops/formula.h"
#include "ops/launch.h"

enum { OUT, INPUT, TARGET, WEIGHT, POSITIVE_WEIGHT, DELTA, DIVISOR, GRAD };

/* The variant is the kind, and these. */
enum { KIND_MASK = 7, IS_REDUCED = 8, NEEDS_FLOAT64 = 16 };

/* PyTorch's bounds, which keep the loss and its gradient finite at probabilities of 0 and 1. */
static const double least_logarithm = -100;
static const double least_variance = 1e-12;

/* Smooth L1 is Huber's loss over delta. Further from 1 than this factor, a delta could take that
 * loss, or a gradient over it, out of float32's range. */
static const double delta_range = 0x1p32;

static const char *const names[] = {"mse_loss", "smooth_l1_loss", "huber_loss",
                                    "binary_cross_entropy", "binary_cross_entropy_with_logits"};

static cairn_loss_kind kind_of(const cairn_writer *w) {
    return (cairn_loss_kind)(variant(w) & KIND_MASK);
}

static void work_like_wider(cairn_writer *w) {
    work_like(w, dtype_of(w, TARGET) == CAIRN_FLOAT64 ? TARGET : INPUT);
    if (variant(w) & NEEDS_FLOAT64)
        w->type = CAIRN_F64;
}

static cairn_ssa difference(cairn_writer *w) {
    return minus(w, get(w, INPUT), get(w, TARGET));
}

static cairn_ssa weighted(cairn_writer *w, cairn_ssa value) {
    if (kind_of(w) == CAIRN_SMOOTH_L1_LOSS)
        value = over(w, value, get(w, DELTA));
    return has(w, WEIGHT) ? times(w, value, get(w, WEIGHT)) : value;
}

static cairn_ssa bounded_logarithm(cairn_writer *w, cairn_primitive logarithm, cairn_ssa value) {
    return binary(w, CAIRN_P_MAX, unary(w, logarithm, value), number(w, least_logarithm));
}

static cairn_ssa binary_cross_entropy(cairn_writer *w) {
    static const cairn_failure failure = {
        CAIRN_BAD_VALUE, "all elements of the input and target should be between 0 and 1"};
    cairn_ssa x = get(w, INPUT);
    cairn_ssa target = get(w, TARGET);
    require(w,
            both(w, at_most(w, number(w, 0), binary(w, CAIRN_P_MIN, x, target)),
                 at_most(w, binary(w, CAIRN_P_MAX, x, target), number(w, 1))),
            &failure);
    cairn_ssa miss = bounded_logarithm(w, CAIRN_P_LOG1P, negated(w, x));
    return minus(w, times(w, minus(w, target, number(w, 1)), miss),
                 times(w, target, bounded_logarithm(w, CAIRN_P_LOG, x)));
}

/* What multiplies -log(sigmoid(x)). */
static cairn_ssa class_weight(cairn_writer *w) {
    if (!has(w, POSITIVE_WEIGHT))
        return number(w, 1);
    cairn_ssa extra = minus(w, get(w, POSITIVE_WEIGHT), number(w, 1));
    return times_plus(w, extra, get(w, TARGET), number(w, 1));
}

static cairn_ssa binary_cross_entropy_with_logits(cairn_writer *w) {
    cairn_ssa x = get(w, INPUT);
    return minus(w, times(w, one_minus(w, get(w, TARGET)), x),
                 times(w, class_weight(w), log_sigmoid_of(w, x)));
}

static cairn_ssa loss_of_point(cairn_writer *w) {
    switch (kind_of(w)) {
    case CAIRN_MSE_LOSS:
        return times(w, difference(w), difference(w));
    case CAIRN_BCE_LOSS:
        return binary_cross_entropy(w);
    case CAIRN_BCE_WITH_LOGITS_LOSS:
        return binary_cross_entropy_with_logits(w);
    default:
        return binary(w, CAIRN_P_HUBER, difference(w), get(w, DELTA));
    }
}

/* For MSE it is half the slope. */
static cairn_ssa slope_of_point(cairn_writer *w) {
    cairn_ssa x = get(w, INPUT);
    switch (kind_of(w)) {
    case CAIRN_MSE_LOSS:
        return difference(w);
    case CAIRN_BCE_LOSS:
        return over(
            w, difference(w),
            binary(w, CAIRN_P_MAX, times(w, one_minus(w, x), x), number(w, least_variance)));
    case CAIRN_BCE_WITH_LOGITS_LOSS:
        return minus(w, one_minus(w, get(w, TARGET)),
                     times_sigmoid(w, class_weight(w), negated(w, x)));
    default:
        return clamped(w, difference(w), negated(w, get(w, DELTA)), get(w, DELTA));
    }
}

static void write_loss(cairn_writer *w) {
    work_like_wider(w);
    cairn_ssa loss = weighted(w, loss_of_point(w));
    put(w, OUT, variant(w) & IS_REDUCED ? row_mean(w, loss, DIVISOR) : loss);
}

static void write_gradient(cairn_writer *w) {
    work_like_wider(w);
    cairn_ssa grad =
        variant(w) & IS_REDUCED ? over(w, get(w, GRAD), get(w, DIVISOR)) : get(w, GRAD);
    if (kind_of(w) == CAIRN_MSE_LOSS) /* once for the op, and not at each point */
        grad = scaled(w, 2, grad);
    put(w, OUT, times(w, slope_of_point(w), weighted(w, grad)));
}

static cairn_status check(const cairn_pointwise_loss *given, const cairn_tensor *loss) {
    CAIRN_REQUIRE(given, "pointwise_loss: the description is NULL");
    CAIRN_REQUIRE((unsigned)given->kind <= CAIRN_BCE_WITH_LOGITS_LOSS,
                  "pointwise_loss: %d is not a kind of loss", (int)given->kind);
    const char *name = names[given->kind];
    CAIRN_REQUIRE((unsigned)given->reduction <= CAIRN_LOSS_SUM, "%s: %d is not a reduction", name,
                  (int)given->reduction);
    CAIRN_TRY(cairn_check_alike(name, (const cairn_tensor *[]){given->input, given->target}, 2));
    CAIRN_CHECK_TENSORS(name, loss);
    CAIRN_CHECK_OPTIONAL(name, given->weight, given->positive_weight);
    CAIRN_TRY(cairn_check_float(name, loss));
    CAIRN_REQUIRE(!given->positive_weight || given->kind == CAIRN_BCE_WITH_LOGITS_LOSS,
                  "%s: takes no positive weight", name);
    CAIRN_REQUIRE(given->delta > 0 ||
                      (given->kind != CAIRN_SMOOTH_L1_LOSS && given->kind != CAIRN_HUBER_LOSS),
                  "%s: delta should be positive, not %g", name, given->delta);
    return cairn_check_shaped(name, loss,
                              given->reduction == CAIRN_LOSS_NONE ? given->input->rank : 0,
                              given->input->shape);
}

static cairn_status launch(cairn_stream *stream, const cairn_tensor *out,
                           const cairn_tensor *grad_loss, const cairn_pointwise_loss *given) {
    const cairn_tensor *input = given->input;
    bool is_reduced = given->reduction != CAIRN_LOSS_NONE;
    bool sums = is_reduced && !grad_loss && input->rank > 0;
    bool needs_float64 = given->kind == CAIRN_SMOOTH_L1_LOSS &&
                         (given->delta < 1 / delta_range || given->delta > delta_range);
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, names[given->kind], grad_loss ? write_gradient : write_loss,
                       given->kind | (sums || (grad_loss && is_reduced) ? IS_REDUCED : 0) |
                           (needs_float64 ? NEEDS_FLOAT64 : 0),
                       input, sums ? (1U << input->rank) - 1 : 0);
    cairn_kernel_output(&kernel, out, sums ? CAIRN_PER_ROW : CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, input);
    cairn_kernel_input(&kernel, given->target);
    cairn_kernel_input(&kernel, given->weight);
    cairn_kernel_input(&kernel, given->positive_weight);
    cairn_kernel_real(&kernel, given->delta);
    cairn_kernel_real(&kernel,
                      given->reduction == CAIRN_LOSS_MEAN ? (double)cairn_view_count(input) : 1);
    cairn_kernel_input(&kernel, grad_loss);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_pointwise_loss_forward(cairn_stream *stream, const cairn_tensor *loss,
                                          const cairn_pointwise_loss *given) {
    CAIRN_TRY(check(given, loss));
    return launch(stream, loss, NULL, given);
}

cairn_status cairn_pointwise_loss_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                           const cairn_tensor *grad_loss,
                                           const cairn_pointwise_loss *given) {
    CAIRN_TRY(check(given, grad_loss));
    CAIRN_TRY(cairn_check_alike(names[given->kind],
                                (const cairn_tensor *[]){given->input, grad_input}, 2));
    return launch(stream, grad_input, grad_loss, given);
}
