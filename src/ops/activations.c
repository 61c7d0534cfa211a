#include "ops/activations.h"

#include "ops/formula.h"

static const double root_half = 0.70710678118654752;
static const double root_two_over_pi = 0.79788456080286536;
static const double gelu_cubic = 0.044715;

static cairn_ssa if_positive(cairn_writer *w, cairn_ssa x, cairn_ssa yes, cairn_ssa no) {
    return ternary(w, CAIRN_P_IF_POSITIVE, x, yes, no);
}
static cairn_ssa zero_if_at_most(cairn_writer *w, cairn_ssa value, cairn_ssa a, cairn_ssa b) {
    return ternary(w, CAIRN_P_ZERO_IF_LE, value, a, b);
}

FORMULA(sigmoid) {
    return times_sigmoid(w, number(w, 1), x[0]);
}
FORMULA(silu) {
    return times_sigmoid(w, x[0], x[0]);
}
FORMULA(relu) {
    return binary(w, CAIRN_P_MAX, x[0], number(w, 0));
}
FORMULA(leaky_relu) {
    return if_positive(w, x[0], x[0], times(w, x[0], x[1]));
}
FORMULA(gelu_gate) {
    return one_plus(w, unary(w, CAIRN_P_ERF, scaled(w, root_half, x[0])));
}
FORMULA(gelu) {
    return times(w, scaled(w, 0.5, x[0]), gelu_gate(w, x));
}

FORMULA(gelu_tanh_gate) {
    cairn_ssa inner =
        times_plus(w, number(w, gelu_cubic), times(w, times(w, x[0], x[0]), x[0]), x[0]);
    return unary(w, CAIRN_P_TANH, scaled(w, root_two_over_pi, inner));
}

FORMULA(gelu_tanh) {
    return times(w, scaled(w, 0.5, x[0]), one_plus(w, gelu_tanh_gate(w, x)));
}

FORMULA(threshold) {
    return ternary(w, CAIRN_P_THRESHOLD, x[0], x[1], x[2]);
}
FORMULA(glu) {
    return times_sigmoid(w, x[0], x[1]);
}
FORMULA(hardshrink) {
    return zero_if_at_most(w, x[0], magnitude(w, x[0]), x[1]);
}
FORMULA(softshrink) {
    return minus(w, x[0], clamped(w, x[0], negated(w, x[1]), x[1]));
}

FORMULA(softplus) {
    cairn_ssa steep = times(w, x[0], x[1]);
    cairn_ssa soft = unary(w, CAIRN_P_LOG1P, unary(w, CAIRN_P_EXP, steep));
    return choose(w, less(w, x[2], steep), x[0], over(w, soft, x[1]));
}

FORMULA(log_sigmoid) {
    return log_sigmoid_of(w, x[0]);
}

FORMULA(elu) {
    cairn_ssa curve = unary(w, CAIRN_P_EXPM1, times(w, x[0], x[3]));
    return choose(w, is_negative(w, x[0]), times(w, curve, times(w, x[1], x[2])),
                  times(w, x[0], x[2]));
}

/* From 20 on, mish's gate is 1 even in float64, and a larger exponential could overflow. */
FORMULA(mish_exponential) {
    return unary(w, CAIRN_P_EXP, binary(w, CAIRN_P_MIN, x[0], number(w, 20)));
}

/* tanh(log(1 + e)) is n / (n + 2), where n is e (e + 2). */
FORMULA(mish_gate) {
    cairn_ssa e = mish_exponential(w, x);
    cairn_ssa n = times(w, e, plus(w, e, number(w, 2)));
    return over(w, n, plus(w, n, number(w, 2)));
}

FORMULA(mish) {
    return times(w, x[0], mish_gate(w, x));
}

/* The least probability that logit lets through. */
static cairn_ssa logit_floor(cairn_writer *w, cairn_ssa epsilon, double if_none) {
    return choose(w, is_negative(w, epsilon), number(w, if_none), epsilon);
}

FORMULA(logit) {
    cairn_ssa low = logit_floor(w, x[1], -INFINITY);
    cairn_ssa p =
        choose(w, less(w, x[0], low), low, binary(w, CAIRN_P_MIN, x[0], one_minus(w, low)));
    return unary(w, CAIRN_P_LOG, over(w, p, one_minus(w, p)));
}

FORMULA(tanh_backward) {
    return times(w, x[0], one_minus(w, times(w, x[1], x[1])));
}
FORMULA(sigmoid_backward) {
    return times(w, times(w, x[0], one_minus(w, x[1])), x[1]);
}
FORMULA(threshold_backward) {
    return zero_if_at_most(w, x[0], x[1], x[2]);
}
FORMULA(leaky_relu_backward) {
    return if_positive(w, x[1], x[0], times(w, x[0], x[2]));
}
FORMULA(dropout_backward) {
    return times(w, times(w, x[0], x[1]), x[2]);
}

FORMULA(silu_backward) {
    cairn_ssa gate = sigmoid(w, x + 1);
    return times(w, times(w, x[0], gate), times_plus(w, x[1], one_minus(w, gate), number(w, 1)));
}

FORMULA(gelu_backward) {
    cairn_ssa bell = unary(w, CAIRN_P_EXP, scaled(w, -0.5, times(w, x[1], x[1])));
    cairn_ssa slope = times_plus(w, x[1], scaled(w, root_two_over_pi / 2, bell),
                                 scaled(w, 0.5, gelu_gate(w, x + 1)));
    return times(w, x[0], slope);
}

FORMULA(gelu_tanh_backward) {
    cairn_ssa gate = gelu_tanh_gate(w, x + 1);
    cairn_ssa inner_slope = times_plus(w, number(w, 3 * gelu_cubic * root_two_over_pi),
                                       times(w, x[1], x[1]), number(w, root_two_over_pi));
    cairn_ssa gate_slope = times(w, one_minus(w, times(w, gate, gate)), inner_slope);
    return times(w, scaled(w, 0.5, x[0]), times_plus(w, x[1], gate_slope, one_plus(w, gate)));
}

FORMULA(hardtanh_backward) {
    return zero_if_at_most(w, zero_if_at_most(w, x[0], x[1], x[2]), x[3], x[1]);
}
FORMULA(shrink_backward) {
    return zero_if_at_most(w, x[0], magnitude(w, x[1]), x[2]);
}
FORMULA(prelu_slope_backward) {
    return if_positive(w, x[1], number(w, 0), times(w, x[0], x[1]));
}
FORMULA(log_sigmoid_backward) {
    return times_sigmoid(w, x[0], negated(w, x[1]));
}

FORMULA(glu_gate_backward) {
    cairn_ssa gate = sigmoid(w, x + 2);
    return times(w, times(w, times(w, one_minus(w, gate), gate), x[1]), x[0]);
}

FORMULA(softplus_backward) {
    cairn_ssa steep = times(w, x[1], x[2]);
    return choose(w, less(w, x[3], steep), x[0], times_sigmoid(w, x[0], steep));
}

FORMULA(elu_backward) {
    cairn_ssa rise = unary(w, CAIRN_P_EXP, times(w, x[1], x[4]));
    cairn_ssa slope = times(w, rise, times(w, times(w, x[2], x[3]), x[4]));
    return times(w, x[0], if_positive(w, x[1], x[3], slope));
}

FORMULA(elu_output_backward) {
    cairn_ssa slope = times(w, plus(w, x[1], times(w, x[2], x[3])), x[4]);
    return times(w, x[0], if_positive(w, x[1], x[3], slope));
}

FORMULA(mish_backward) {
    cairn_ssa e = mish_exponential(w, x + 1);
    cairn_ssa gate = mish_gate(w, x + 1);
    cairn_ssa slope = times(w, over(w, e, one_plus(w, e)), one_minus(w, times(w, gate, gate)));
    return times(w, x[0], times_plus(w, x[1], slope, gate));
}

FORMULA(logit_backward) {
    cairn_ssa low = logit_floor(w, x[2], 0);
    cairn_ssa outside = either(w, less(w, x[1], low), less(w, one_minus(w, low), x[1]));
    return choose(w, outside, choose(w, is_negative(w, x[2]), number(w, NAN), number(w, 0)),
                  over(w, x[0], times(w, x[1], one_minus(w, x[1]))));
}

const cairn_function_entry cairn_activations[CAIRN_FUNCTION_COUNT] = {
    [CAIRN_SIGMOID] = {"sigmoid", 1, 1, TO_FLOAT, BY(sigmoid)},
    [CAIRN_RELU] = {"relu", 1, 1, NUMBERS, BY(relu)},
    [CAIRN_SILU] = {"silu", 1, 1, FLOATS, BY(silu)},
    [CAIRN_GELU] = {"gelu", 1, 1, FLOATS, BY(gelu)},
    [CAIRN_GELU_TANH] = {"gelu", 1, 1, FLOATS, BY(gelu_tanh)},
    [CAIRN_LEAKY_RELU] = {"leaky_relu", 2, 1, FLOATS, BY(leaky_relu)},
    [CAIRN_TANH_BACKWARD] = {"tanh_backward", 2, 2, FLOATS, BY(tanh_backward)},
    [CAIRN_SIGMOID_BACKWARD] = {"sigmoid_backward", 2, 2, FLOATS, BY(sigmoid_backward)},
    [CAIRN_SILU_BACKWARD] = {"silu_backward", 2, 2, FLOATS, BY(silu_backward)},
    [CAIRN_GELU_BACKWARD] = {"gelu_backward", 2, 2, FLOATS, BY(gelu_backward)},
    [CAIRN_GELU_TANH_BACKWARD] = {"gelu_backward", 2, 2, FLOATS, BY(gelu_tanh_backward)},
    [CAIRN_THRESHOLD_BACKWARD] = {"threshold_backward", 3, 2, NUMBERS, BY(threshold_backward)},
    [CAIRN_LEAKY_RELU_BACKWARD] = {"leaky_relu_backward", 3, 2, FLOATS, BY(leaky_relu_backward)},
    [CAIRN_DROPOUT_BACKWARD] = {"dropout_backward", 3, 1, FLOATS, BY(dropout_backward)},
    [CAIRN_HARDSIGMOID] = {"hardsigmoid", 1, 1, FLOATS, IS(HARDSIGMOID)},
    [CAIRN_HARDSWISH] = {"hardswish", 1, 1, FLOATS, IS(HARDSWISH)},
    [CAIRN_LOG_SIGMOID] = {"log_sigmoid", 1, 1, FLOATS, BY(log_sigmoid)},
    [CAIRN_MISH] = {"mish", 1, 1, FLOATS, BY(mish)},
    [CAIRN_GLU] = {"glu", 2, 2, FLOATS, BY(glu)},
    [CAIRN_HARDSHRINK] = {"hardshrink", 2, 2, FLOATS, BY(hardshrink)},
    [CAIRN_SOFTSHRINK] = {"softshrink", 2, 1, FLOATS, BY(softshrink)},
    [CAIRN_LOGIT] = {"logit", 2, 1, TO_FLOAT, BY(logit)},
    [CAIRN_THRESHOLD] = {"threshold", 3, 1, NUMBERS, BY(threshold)},
    [CAIRN_SOFTPLUS] = {"softplus", 3, 1, FLOATS, BY(softplus)},
    [CAIRN_ELU] = {"elu", 4, 1, FLOATS, BY(elu)},
    [CAIRN_HARDSIGMOID_BACKWARD] = {"hardsigmoid_backward", 2, 2, FLOATS, IS(HARDSIGMOID_BACKWARD)},
    [CAIRN_HARDSWISH_BACKWARD] = {"hardswish_backward", 2, 2, FLOATS, IS(HARDSWISH_BACKWARD)},
    [CAIRN_LOG_SIGMOID_BACKWARD] = {"log_sigmoid_backward", 2, 2, FLOATS, BY(log_sigmoid_backward)},
    [CAIRN_MISH_BACKWARD] = {"mish_backward", 2, 2, FLOATS, BY(mish_backward)},
    [CAIRN_PRELU_SLOPE_BACKWARD] = {"prelu_backward", 2, 2, FLOATS, BY(prelu_slope_backward)},
    [CAIRN_GLU_GATE_BACKWARD] = {"glu_backward", 3, 3, FLOATS, BY(glu_gate_backward)},
    [CAIRN_SHRINK_BACKWARD] = {"shrink_backward", 3, 3, FLOATS, BY(shrink_backward)},
    [CAIRN_LOGIT_BACKWARD] = {"logit_backward", 3, 2, FLOATS, BY(logit_backward)},
    [CAIRN_HARDTANH_BACKWARD] = {"hardtanh_backward", 4, 2, FLOATS, BY(hardtanh_backward)},
    [CAIRN_SOFTPLUS_BACKWARD] = {"softplus_backward", 4, 2, FLOATS, BY(softplus_backward)},
    [CAIRN_ELU_BACKWARD] = {"elu_backward", 5, 2, FLOATS, BY(elu_backward)},
    [CAIRN_ELU_OUTPUT_BACKWARD] = {"elu_backward", 5, 2, FLOATS, BY(elu_output_backward)},
};
