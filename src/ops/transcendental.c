#include "ops/transcendental.h"

#include "ops/formula.h"

/* Past this, exp(-x) is lost beside exp(x). */
static const double lone_exponential = 40;
/* Past this, 1 is lost beside x squared even in float64. */
static const double lone_square = 0x1p28;

/* exp(x) overflows before exp(x) / 2 does, so a large x is first made smaller by 2. */
static cairn_ssa reduced(cairn_writer *w, cairn_ssa size, cairn_ssa is_large) {
    return choose(w, is_large, minus(w, size, number(w, 2)), size);
}

static cairn_ssa halved(cairn_writer *w, cairn_ssa sum, cairn_ssa is_large) {
    return times(w, sum, choose(w, is_large, number(w, M_E * M_E / 2), number(w, 0.5)));
}

FORMULA(hyperbolic_sine) {
    if (w->type == CAIRN_F64)
        return unary(w, CAIRN_P_SINH, x[0]);
    cairn_ssa size = magnitude(w, x[0]);
    cairn_ssa is_large = less(w, number(w, lone_exponential), size);
    cairn_ssa rise = unary(w, CAIRN_P_EXPM1, reduced(w, size, is_large));
    cairn_ssa fall = choose(w, is_large, number(w, 0), over(w, rise, one_plus(w, rise)));
    return binary(w, CAIRN_P_COPYSIGN, halved(w, plus(w, rise, fall), is_large), x[0]);
}

FORMULA(hyperbolic_cosine) {
    if (w->type == CAIRN_F64)
        return unary(w, CAIRN_P_COSH, x[0]);
    cairn_ssa size = magnitude(w, x[0]);
    cairn_ssa is_large = less(w, number(w, lone_exponential), size);
    cairn_ssa rise = unary(w, CAIRN_P_EXP, reduced(w, size, is_large));
    return halved(w, plus(w, rise, reciprocal(w, rise)), is_large);
}

/* log(1 + excess), where that is log(2 size) for a size whose square may overflow. */
static cairn_ssa area(cairn_writer *w, cairn_ssa size, cairn_ssa excess) {
    cairn_ssa is_large = less(w, number(w, lone_square), size);
    cairn_ssa taken = choose(w, is_large, minus(w, size, number(w, 1)), excess);
    return plus(w, unary(w, CAIRN_P_LOG1P, taken),
                choose(w, is_large, number(w, M_LN2), number(w, 0)));
}

FORMULA(area_sine) {
    cairn_ssa size = magnitude(w, x[0]);
    cairn_ssa square = times(w, size, size);
    cairn_ssa rest = over(w, square, one_plus(w, unary(w, CAIRN_P_SQRT, one_plus(w, square))));
    return binary(w, CAIRN_P_COPYSIGN, area(w, size, plus(w, size, rest)), x[0]);
}

FORMULA(area_cosine) {
    cairn_ssa above = minus(w, x[0], number(w, 1));
    cairn_ssa root = unary(w, CAIRN_P_SQRT, times(w, above, one_plus(w, magnitude(w, x[0]))));
    return area(w, x[0], plus(w, above, root));
}

FORMULA(area_tangent) {
    cairn_ssa size = magnitude(w, x[0]);
    cairn_ssa twice = unary(w, CAIRN_P_LOG1P, over(w, plus(w, size, size), one_minus(w, size)));
    return times(w, twice, binary(w, CAIRN_P_COPYSIGN, number(w, 0.5), x[0]));
}

FORMULA(sinc) {
    cairn_ssa angle = scaled(w, M_PI, x[0]);
    return choose(w, is_zero(w, x[0]), number(w, 1), over(w, unary(w, CAIRN_P_SIN, angle), angle));
}

static cairn_ssa times_unless_zero(cairn_writer *w, const cairn_ssa *x, cairn_primitive logarithm) {
    return choose(w, both(w, is_zero(w, x[0]), equal(w, x[1], x[1])), number(w, 0),
                  times(w, x[0], unary(w, logarithm, x[1])));
}

FORMULA(xlogy) {
    return times_unless_zero(w, x, CAIRN_P_LOG);
}
FORMULA(xlog1py) {
    return times_unless_zero(w, x, CAIRN_P_LOG1P);
}

FORMULA(entropy) {
    cairn_ssa term = xlogy(w, (const cairn_ssa[]){negated(w, x[0]), x[0]});
    return choose(w, is_negative(w, x[0]), number(w, -INFINITY), term);
}

/* The smaller less the larger, which is 0 for equal infinities. */
FORMULA(gap) {
    cairn_ssa below = binary(w, CAIRN_P_COPYSIGN, minus(w, x[0], x[1]), number(w, -1));
    return choose(w, equal(w, x[0], x[1]), number(w, 0), below);
}

FORMULA(log_add_exp) {
    cairn_ssa rest = unary(w, CAIRN_P_LOG1P, unary(w, CAIRN_P_EXP, gap(w, x)));
    return plus(w, binary(w, CAIRN_P_MAX, x[0], x[1]), rest);
}

FORMULA(log_add_exp2) {
    cairn_ssa rest = unary(w, CAIRN_P_LOG1P, unary(w, CAIRN_P_EXP2, gap(w, x)));
    return times_plus(w, rest, number(w, M_LOG2E), binary(w, CAIRN_P_MAX, x[0], x[1]));
}

/* For x >= 0: the asymptotic series at x + 10, less the ten steps up to there. Those go in pairs,
 * since 1 / (x + k) + 1 / (x + 9 - k) is (2 x + 9) / (x (x + 9) + k (9 - k)). */
static cairn_ssa digamma_of_positive(cairn_writer *w, cairn_ssa x) {
    /* The Bernoulli numbers B(2 n) / 2 n, from the highest down. */
    static const double series[] = {1.0 / 12,  -691.0 / 32760, 1.0 / 132, -1.0 / 240,
                                    1.0 / 252, -1.0 / 120,     1.0 / 12};
    cairn_ssa near = binary(w, CAIRN_P_MIN, x, number(w, 0x1p60)); /* keeps the products finite */
    cairn_ssa product = times(w, near, plus(w, near, number(w, 9)));
    cairn_ssa steps = reciprocal(w, product);
    for (int k = 1; k < 5; k++)
        steps = plus(w, steps, reciprocal(w, plus(w, product, number(w, k * (9 - k)))));
    steps = times(w, steps, times_plus(w, near, number(w, 2), number(w, 9)));
    cairn_ssa far = plus(w, x, number(w, 10));
    cairn_ssa inverse = reciprocal(w, far);
    cairn_ssa sum = number(w, series[0]);
    for (int i = 1; i < CAIRN_LENGTH(series); i++)
        sum = times_plus(w, sum, times(w, inverse, inverse), number(w, series[i]));
    sum = times_plus(w, times_plus(w, sum, inverse, number(w, 0.5)), inverse, steps);
    return minus(w, unary(w, CAIRN_P_LOG, far), sum);
}

/* In float64, because its terms cancel near each root. A negative x is reflected. */
FORMULA(digamma) {
    const cairn_type own = w->type;
    w->type = CAIRN_F64;
    cairn_ssa wide = working(w, x[0]);
    cairn_ssa reflects = is_negative(w, wide);
    cairn_ssa value = digamma_of_positive(w, choose(w, reflects, one_minus(w, wide), wide));
    cairn_ssa part = minus(w, wide, unary(w, CAIRN_P_ROUND, wide));
    cairn_ssa pole = over(w, number(w, M_PI), unary(w, CAIRN_P_TAN, scaled(w, M_PI, part)));
    pole = choose(w, is_zero(w, part), number(w, NAN), pole);
    value = choose(w, reflects, minus(w, value, pole), value);
    w->type = own;
    return working(w, value);
}

const cairn_function_entry cairn_transcendental[CAIRN_FUNCTION_COUNT] = {
    [CAIRN_EXP] = {"exp", 1, 1, TO_FLOAT, IS(EXP)},
    [CAIRN_EXPM1] = {"expm1", 1, 1, TO_FLOAT, IS(EXPM1)},
    [CAIRN_LOG] = {"log", 1, 1, TO_FLOAT, IS(LOG)},
    [CAIRN_LOG1P] = {"log1p", 1, 1, TO_FLOAT, IS(LOG1P)},
    [CAIRN_SIN] = {"sin", 1, 1, TO_FLOAT, IS(SIN)},
    [CAIRN_COS] = {"cos", 1, 1, TO_FLOAT, IS(COS)},
    [CAIRN_TANH] = {"tanh", 1, 1, TO_FLOAT, IS(TANH)},
    [CAIRN_ERF] = {"erf", 1, 1, TO_FLOAT, IS(ERF)},
    [CAIRN_TAN] = {"tan", 1, 1, TO_FLOAT, IS(TAN)},
    [CAIRN_ASIN] = {"asin", 1, 1, TO_FLOAT, IS(ASIN)},
    [CAIRN_ACOS] = {"acos", 1, 1, TO_FLOAT, IS(ACOS)},
    [CAIRN_ATAN] = {"atan", 1, 1, TO_FLOAT, IS(ATAN)},
    [CAIRN_EXP2] = {"exp2", 1, 1, TO_FLOAT, IS(EXP2)},
    [CAIRN_LOG2] = {"log2", 1, 1, TO_FLOAT, IS(LOG2)},
    [CAIRN_LOG10] = {"log10", 1, 1, TO_FLOAT, IS(LOG10)},
    [CAIRN_ERFC] = {"erfc", 1, 1, TO_FLOAT, IS(ERFC)},
    [CAIRN_LGAMMA] = {"lgamma", 1, 1, TO_FLOAT, IS(LGAMMA)},
    [CAIRN_SINH] = {"sinh", 1, 1, TO_FLOAT, BY(hyperbolic_sine)},
    [CAIRN_COSH] = {"cosh", 1, 1, TO_FLOAT, BY(hyperbolic_cosine)},
    [CAIRN_ASINH] = {"asinh", 1, 1, TO_FLOAT, BY(area_sine)},
    [CAIRN_ACOSH] = {"acosh", 1, 1, TO_FLOAT, BY(area_cosine)},
    [CAIRN_ATANH] = {"atanh", 1, 1, TO_FLOAT, BY(area_tangent)},
    [CAIRN_SINC] = {"sinc", 1, 1, TO_FLOAT, BY(sinc)},
    [CAIRN_DIGAMMA] = {"digamma", 1, 1, TO_FLOAT, BY(digamma)},
    [CAIRN_ENTR] = {"entr", 1, 1, TO_FLOAT, BY(entropy)},
    [CAIRN_ERFINV] = {"erfinv", 1, 1, TO_FLOAT | CAIRN_REFUSES_FLOAT64, IS(ERFINV)},
    [CAIRN_ATAN2] = {"atan2", 2, 2, TO_FLOAT, IS(ATAN2)},
    [CAIRN_HYPOT] = {"hypot", 2, 2, FLOATS, IS(HYPOT)},
    [CAIRN_XLOGY] = {"xlogy", 2, 2, TO_FLOAT, BY(xlogy)},
    [CAIRN_XLOG1PY] = {"xlog1py", 2, 2, TO_FLOAT, BY(xlog1py)},
    [CAIRN_LOGADDEXP] = {"logaddexp", 2, 2, FLOATS, BY(log_add_exp)},
    [CAIRN_LOGADDEXP2] = {"logaddexp2", 2, 2, FLOATS, BY(log_add_exp2)},
};
