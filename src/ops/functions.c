#include "ops/functions.h"

#include "ops/recipe.h"

#define FORMULA(name) static cairn_ssa name(cairn_writer *w, const cairn_ssa *x)

static const double root_half = 0.70710678118654752;
static const double root_two_over_pi = 0.79788456080286536;
static const double gelu_cubic = 0.044715;

static bool is_float(const cairn_writer *w) {
    return cairn_type_is_float(w->type);
}
static cairn_ssa one_plus(cairn_writer *w, cairn_ssa a) {
    return plus(w, number(w, 1), a);
}
static cairn_ssa one_minus(cairn_writer *w, cairn_ssa a) {
    return minus(w, number(w, 1), a);
}
static cairn_ssa scaled(cairn_writer *w, double by, cairn_ssa a) {
    return times(w, number(w, by), a);
}
static cairn_ssa is_negative(cairn_writer *w, cairn_ssa a) {
    return less(w, a, number(w, 0));
}
static cairn_ssa is_positive(cairn_writer *w, cairn_ssa a) {
    return less(w, number(w, 0), a);
}

FORMULA(sign) {
    return minus(w, is_positive(w, x[0]), is_negative(w, x[0]));
}
FORMULA(inverse) {
    return reciprocal(w, x[0]);
}
FORMULA(inverse_root) {
    return reciprocal(w, unary(w, CAIRN_P_SQRT, x[0]));
}
FORMULA(square) {
    return times(w, x[0], x[0]);
}
FORMULA(cube) {
    return times(w, square(w, x), x[0]);
}
FORMULA(inverse_square) {
    return reciprocal(w, square(w, x));
}

FORMULA(itself) {
    (void)w;
    return x[0];
}

/* The factor undoes the rounding of 1 + x. */
FORMULA(log_one_plus) {
    cairn_ssa sum = one_plus(w, x[0]);
    cairn_ssa kept = minus(w, sum, number(w, 1));
    cairn_ssa factor = choose(w, equal(w, kept, x[0]), number(w, 1), over(w, x[0], kept));
    return choose(w, equal(w, kept, number(w, 0)), x[0],
                  times(w, unary(w, CAIRN_P_LOG, sum), factor));
}

FORMULA(sigmoid) {
    return reciprocal(w, sigmoid_divisor(w, x[0]));
}
FORMULA(silu) {
    return over(w, x[0], sigmoid_divisor(w, x[0]));
}
FORMULA(relu) {
    return binary(w, CAIRN_P_MAX, x[0], number(w, 0));
}
FORMULA(leaky_relu) {
    return choose(w, is_positive(w, x[0]), x[0], times(w, x[0], x[1]));
}
FORMULA(gelu_gate) {
    return one_plus(w, unary(w, CAIRN_P_ERF, scaled(w, root_half, x[0])));
}
FORMULA(gelu) {
    return times(w, scaled(w, 0.5, x[0]), gelu_gate(w, x));
}

FORMULA(gelu_tanh_gate) {
    cairn_ssa inner = times_plus(w, number(w, gelu_cubic), cube(w, x), x[0]);
    return unary(w, CAIRN_P_TANH, scaled(w, root_two_over_pi, inner));
}

FORMULA(gelu_tanh) {
    return times(w, scaled(w, 0.5, x[0]), one_plus(w, gelu_tanh_gate(w, x)));
}

FORMULA(is_nan) {
    return unequal(w, x[0], x[0]);
}
FORMULA(logical_not) {
    return equal(w, x[0], number(w, 0));
}
FORMULA(logical_and) {
    return both(w, truth(w, x[0]), truth(w, x[1]));
}
FORMULA(logical_or) {
    return either(w, truth(w, x[0]), truth(w, x[1]));
}
FORMULA(logical_xor) {
    return unequal(w, truth(w, x[0]), truth(w, x[1]));
}
FORMULA(greater) {
    return less(w, x[1], x[0]);
}
FORMULA(at_least) {
    return at_most(w, x[1], x[0]);
}

/* The input is argument 1 of the signature; the output is argument 0. */
FORMULA(bitwise_not) {
    return binary(w, CAIRN_P_XOR, x[0], number(w, dtype_of(w, 1) == CAIRN_BOOL ? 1 : -1));
}

static void refuse_zero_divisor(cairn_writer *w, cairn_ssa divisor) {
    static const cairn_failure failure = {CAIRN_BAD_VALUE, "ZeroDivisionError"};
    if (!is_float(w))
        require(w, truth(w, divisor), &failure);
}

/* Whether the truncated remainder has the wrong sign for a floored division. */
static cairn_ssa overshoots(cairn_writer *w, cairn_ssa rest, cairn_ssa divisor) {
    return both(w, truth(w, rest), unequal(w, is_negative(w, rest), is_negative(w, divisor)));
}

FORMULA(divide_truncating) {
    refuse_zero_divisor(w, x[1]);
    cairn_ssa quotient = over(w, x[0], x[1]);
    return is_float(w) ? unary(w, CAIRN_P_TRUNC, quotient) : quotient;
}

/* As Python's //, which goes through the exact remainder, not the rounded quotient. */
FORMULA(divide_flooring) {
    refuse_zero_divisor(w, x[1]);
    cairn_ssa rest = binary(w, CAIRN_P_REM, x[0], x[1]);
    cairn_ssa step = working(w, overshoots(w, rest, x[1]));
    cairn_ssa quotient = over(w, x[0], x[1]);
    if (!is_float(w))
        return minus(w, quotient, step);
    cairn_ssa whole = unary(w, CAIRN_P_ROUND, minus(w, over(w, minus(w, x[0], rest), x[1]), step));
    return choose(w, truth(w, x[1]), binary(w, CAIRN_P_COPYSIGN, whole, quotient), quotient);
}

FORMULA(floored_remainder) {
    refuse_zero_divisor(w, x[1]);
    cairn_ssa rest = binary(w, CAIRN_P_REM, x[0], x[1]);
    return choose(w, overshoots(w, rest, x[1]), plus(w, rest, x[1]), rest);
}

FORMULA(add_scaled) {
    return times_plus(w, x[1], x[2], x[0]);
}
FORMULA(subtract_scaled) {
    return times_plus(w, x[1], unary(w, CAIRN_P_NEG, x[2]), x[0]);
}
FORMULA(where) {
    return choose(w, x[0], x[1], x[2]);
}
FORMULA(clamp) {
    return binary(w, CAIRN_P_MIN, binary(w, CAIRN_P_MAX, x[0], x[1]), x[2]);
}
FORMULA(add_product) {
    return plus(w, x[0], times(w, times(w, x[3], x[1]), x[2]));
}
FORMULA(add_quotient) {
    return plus(w, x[0], over(w, times(w, x[3], x[1]), x[2]));
}

/* From the nearer end, so that weights of 0 and 1 give the ends exactly. */
FORMULA(interpolate) {
    cairn_ssa early = less(w, unary(w, CAIRN_P_ABS, x[2]), number(w, 0.5));
    cairn_ssa weight = choose(w, early, x[2], minus(w, x[2], number(w, 1)));
    return times_plus(w, weight, minus(w, x[1], x[0]), choose(w, early, x[0], x[1]));
}

FORMULA(tanh_backward) {
    return times(w, x[0], one_minus(w, square(w, x + 1)));
}
FORMULA(sigmoid_backward) {
    return times(w, times(w, x[0], one_minus(w, x[1])), x[1]);
}
FORMULA(threshold_backward) {
    return choose(w, at_most(w, x[1], x[2]), number(w, 0), x[0]);
}
FORMULA(leaky_relu_backward) {
    return choose(w, is_positive(w, x[1]), x[0], times(w, x[0], x[2]));
}
FORMULA(dropout_backward) {
    return times(w, times(w, x[0], x[1]), x[2]);
}

FORMULA(silu_backward) {
    cairn_ssa gate = sigmoid(w, x + 1);
    return times(w, times(w, x[0], gate), times_plus(w, x[1], one_minus(w, gate), number(w, 1)));
}

FORMULA(gelu_backward) {
    cairn_ssa bell = unary(w, CAIRN_P_EXP, scaled(w, -0.5, square(w, x + 1)));
    cairn_ssa slope = times_plus(w, x[1], scaled(w, root_two_over_pi / 2, bell),
                                 scaled(w, 0.5, gelu_gate(w, x + 1)));
    return times(w, x[0], slope);
}

FORMULA(gelu_tanh_backward) {
    cairn_ssa gate = gelu_tanh_gate(w, x + 1);
    cairn_ssa inner_slope = times_plus(w, number(w, 3 * gelu_cubic * root_two_over_pi),
                                       square(w, x + 1), number(w, root_two_over_pi));
    cairn_ssa gate_slope = times(w, one_minus(w, times(w, gate, gate)), inner_slope);
    return times(w, scaled(w, 0.5, x[0]), times_plus(w, x[1], gate_slope, one_plus(w, gate)));
}

enum {
    FLOATS = CAIRN_TAKES_FLOAT,
    NUMBERS = CAIRN_TAKES_INTEGER | FLOATS,
    BITS = CAIRN_TAKES_BOOL | CAIRN_TAKES_INTEGER,
    ANY = BITS | FLOATS,
    TO_FLOAT = FLOATS | CAIRN_BECOMES_FLOAT,
    TO_BOOL = ANY | CAIRN_GIVES_BOOL,
    EXACT = CAIRN_KEEPS_NUMBERS
};

/* Common powers have entries of their own, numbered after the public functions. */
enum {
    FIRST_POWER = CAIRN_DROPOUT_BACKWARD + 1,
    POWER_1 = FIRST_POWER,
    POWER_2,
    POWER_3,
    POWER_HALF,
    POWER_MINUS_HALF,
    POWER_MINUS_1,
    POWER_MINUS_2
};

#define IS(name) NULL, CAIRN_P_##name
#define BY(formula) formula, CAIRN_P_CONSTANT

static const cairn_function_entry functions[] = {
    [CAIRN_ABS] = {"abs", 1, 1, NUMBERS, IS(ABS)},
    [CAIRN_NEG] = {"neg", 1, 1, NUMBERS, IS(NEG)},
    [CAIRN_SIGN] = {"sign", 1, 1, ANY, BY(sign)},
    [CAIRN_FLOOR] = {"floor", 1, 1, FLOATS, IS(FLOOR)},
    [CAIRN_CEIL] = {"ceil", 1, 1, FLOATS, IS(CEIL)},
    [CAIRN_ROUND] = {"round", 1, 1, FLOATS, IS(ROUND)},
    [CAIRN_TRUNC] = {"trunc", 1, 1, FLOATS, IS(TRUNC)},
    [CAIRN_RECIPROCAL] = {"reciprocal", 1, 1, TO_FLOAT, BY(inverse)},
    [CAIRN_SQRT] = {"sqrt", 1, 1, TO_FLOAT, IS(SQRT)},
    [CAIRN_RSQRT] = {"rsqrt", 1, 1, TO_FLOAT, BY(inverse_root)},
    [CAIRN_EXP] = {"exp", 1, 1, TO_FLOAT, IS(EXP)},
    [CAIRN_EXPM1] = {"expm1", 1, 1, TO_FLOAT, IS(EXPM1)},
    [CAIRN_LOG] = {"log", 1, 1, TO_FLOAT, IS(LOG)},
    [CAIRN_LOG1P] = {"log1p", 1, 1, TO_FLOAT, BY(log_one_plus)},
    [CAIRN_SIN] = {"sin", 1, 1, TO_FLOAT, IS(SIN)},
    [CAIRN_COS] = {"cos", 1, 1, TO_FLOAT, IS(COS)},
    [CAIRN_TANH] = {"tanh", 1, 1, TO_FLOAT, IS(TANH)},
    [CAIRN_ERF] = {"erf", 1, 1, TO_FLOAT, IS(ERF)},
    [CAIRN_SIGMOID] = {"sigmoid", 1, 1, TO_FLOAT, BY(sigmoid)},
    [CAIRN_RELU] = {"relu", 1, 1, NUMBERS, BY(relu)},
    [CAIRN_SILU] = {"silu", 1, 1, FLOATS, BY(silu)},
    [CAIRN_GELU] = {"gelu", 1, 1, FLOATS, BY(gelu)},
    [CAIRN_GELU_TANH] = {"gelu", 1, 1, FLOATS, BY(gelu_tanh)},
    [CAIRN_ISNAN] = {"isnan", 1, 1, TO_BOOL, BY(is_nan)},
    [CAIRN_LOGICAL_NOT] = {"logical_not", 1, 1, TO_BOOL, BY(logical_not)},
    [CAIRN_BITWISE_NOT] = {"bitwise_not", 1, 1, BITS, BY(bitwise_not)},
    [CAIRN_ADD] = {"add", 2, 2, ANY, IS(ADD)},
    [CAIRN_SUB] = {"sub", 2, 2, NUMBERS, IS(SUB)},
    [CAIRN_MUL] = {"mul", 2, 2, ANY | EXACT, IS(MUL)},
    [CAIRN_DIV] = {"div", 2, 2, TO_FLOAT | EXACT, IS(DIV)},
    [CAIRN_DIV_TRUNC] = {"div", 2, 2, NUMBERS | EXACT, BY(divide_truncating)},
    [CAIRN_DIV_FLOOR] = {"floor_divide", 2, 2, NUMBERS | EXACT, BY(divide_flooring)},
    [CAIRN_REMAINDER] = {"remainder", 2, 2, NUMBERS, BY(floored_remainder)},
    [CAIRN_POW] = {"pow", 2, 2, NUMBERS, IS(POW)},
    [CAIRN_MAXIMUM] = {"maximum", 2, 2, ANY, IS(MAX)},
    [CAIRN_MINIMUM] = {"minimum", 2, 2, ANY, IS(MIN)},
    [CAIRN_EQ] = {"eq", 2, 2, TO_BOOL, IS(EQ)},
    [CAIRN_NE] = {"ne", 2, 2, TO_BOOL, IS(NE)},
    [CAIRN_LT] = {"lt", 2, 2, TO_BOOL, IS(LT)},
    [CAIRN_LE] = {"le", 2, 2, TO_BOOL, IS(LE)},
    [CAIRN_GT] = {"gt", 2, 2, TO_BOOL, BY(greater)},
    [CAIRN_GE] = {"ge", 2, 2, TO_BOOL, BY(at_least)},
    [CAIRN_LOGICAL_AND] = {"logical_and", 2, 2, TO_BOOL, BY(logical_and)},
    [CAIRN_LOGICAL_OR] = {"logical_or", 2, 2, TO_BOOL, BY(logical_or)},
    [CAIRN_LOGICAL_XOR] = {"logical_xor", 2, 2, TO_BOOL, BY(logical_xor)},
    [CAIRN_BITWISE_AND] = {"bitwise_and", 2, 2, BITS, IS(AND)},
    [CAIRN_BITWISE_OR] = {"bitwise_or", 2, 2, BITS, IS(OR)},
    [CAIRN_BITWISE_XOR] = {"bitwise_xor", 2, 2, BITS, IS(XOR)},
    [CAIRN_ADD_SCALED] = {"add", 3, 2, NUMBERS, BY(add_scaled)},
    [CAIRN_SUB_SCALED] = {"sub", 3, 2, NUMBERS, BY(subtract_scaled)},
    [CAIRN_WHERE] = {"where", 3, 3, ANY | CAIRN_HAS_CONDITION, BY(where)},
    [CAIRN_CLAMP] = {"clamp", 3, 3, NUMBERS, BY(clamp)},
    [CAIRN_LERP] = {"lerp", 3, 2, FLOATS, BY(interpolate)},
    [CAIRN_ADDCMUL] = {"addcmul", 4, 3, NUMBERS, BY(add_product)},
    [CAIRN_ADDCDIV] = {"addcdiv", 4, 3, FLOATS, BY(add_quotient)},
    [CAIRN_LEAKY_RELU] = {"leaky_relu", 2, 1, FLOATS, BY(leaky_relu)},
    [CAIRN_TANH_BACKWARD] = {"tanh_backward", 2, 2, FLOATS, BY(tanh_backward)},
    [CAIRN_SIGMOID_BACKWARD] = {"sigmoid_backward", 2, 2, FLOATS, BY(sigmoid_backward)},
    [CAIRN_SILU_BACKWARD] = {"silu_backward", 2, 2, FLOATS, BY(silu_backward)},
    [CAIRN_GELU_BACKWARD] = {"gelu_backward", 2, 2, FLOATS, BY(gelu_backward)},
    [CAIRN_GELU_TANH_BACKWARD] = {"gelu_backward", 2, 2, FLOATS, BY(gelu_tanh_backward)},
    [CAIRN_THRESHOLD_BACKWARD] = {"threshold_backward", 3, 2, NUMBERS, BY(threshold_backward)},
    [CAIRN_LEAKY_RELU_BACKWARD] = {"leaky_relu_backward", 3, 2, FLOATS, BY(leaky_relu_backward)},
    [CAIRN_DROPOUT_BACKWARD] = {"dropout_backward", 3, 1, FLOATS, BY(dropout_backward)},
    [POWER_1] = {"pow", 2, 2, NUMBERS, BY(itself)},
    [POWER_2] = {"pow", 2, 2, NUMBERS, BY(square)},
    [POWER_3] = {"pow", 2, 2, NUMBERS, BY(cube)},
    [POWER_HALF] = {"pow", 2, 2, FLOATS, IS(SQRT)},
    [POWER_MINUS_HALF] = {"pow", 2, 2, FLOATS, BY(inverse_root)},
    [POWER_MINUS_1] = {"pow", 2, 2, FLOATS, BY(inverse)},
    [POWER_MINUS_2] = {"pow", 2, 2, FLOATS, BY(inverse_square)},
};

const cairn_function_entry *cairn_find_function(cairn_function function) {
    return (unsigned)function < FIRST_POWER ? &functions[function] : NULL;
}

const cairn_function_entry *cairn_find_power(double exponent, bool floating) {
    static const double exponents[] = {1, 2, 3, 0.5, -0.5, -1, -2};
    for (int i = 0; i < CAIRN_LENGTH(exponents); i++)
        if (exponent == exponents[i] &&
            (floating || (functions[FIRST_POWER + i].flags & CAIRN_TAKES_INTEGER)))
            return &functions[FIRST_POWER + i];
    return &functions[CAIRN_POW];
}

int cairn_function_number(const cairn_function_entry *entry) {
    return (int)(entry - functions);
}

const cairn_function_entry *cairn_function_at(int number) {
    return &functions[number];
}
