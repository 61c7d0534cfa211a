#include "ops/functions.h"

#include "ops/activations.h"
#include "ops/formula.h"
#include "ops/transcendental.h"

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
    return clamped(w, x[0], x[1], x[2]);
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

FORMULA(truncated_remainder) {
    refuse_zero_divisor(w, x[1]);
    return binary(w, is_float(w) ? CAIRN_P_FMOD : CAIRN_P_REM, x[0], x[1]);
}

FORMULA(fraction) {
    return minus(w, x[0], unary(w, CAIRN_P_TRUNC, x[0]));
}
FORMULA(heaviside) {
    return choose(w, is_zero(w, x[0]), x[1], working(w, is_positive(w, x[0])));
}
FORMULA(larger_number) {
    return choose(w, either(w, less(w, x[0], x[1]), is_nan(w, x)), x[1], x[0]);
}
FORMULA(smaller_number) {
    return choose(w, either(w, less(w, x[1], x[0]), is_nan(w, x)), x[1], x[0]);
}

FORMULA(sign_bit) {
    cairn_ssa bits = is_float(w) ? unary(w, CAIRN_P_REINTERPRET, x[0]) : x[0];
    return less(w, bits, number_like(w, bits, 0));
}

FORMULA(nan_to_number) {
    return ternary(w, CAIRN_P_IF_NAN, x[0], x[1],
                   ternary(w, CAIRN_P_REPLACE_INFINITIES, x[0], x[2], x[3]));
}

/* It multiplies or divides by a whole power of ten, since a tenth is not exact. */
FORMULA(round_to_decimals) {
    cairn_ssa places = as_type(w, magnitude(w, x[1]), CAIRN_F64);
    cairn_ssa power = binary(w, CAIRN_P_POW, number_like(w, places, 10), places);
    power = working(w, unary(w, CAIRN_P_ROUND, power));
    cairn_ssa up = choose(w, is_negative(w, x[1]), number(w, 1), power);
    cairn_ssa down = choose(w, is_negative(w, x[1]), power, number(w, 1));
    cairn_ssa whole = unary(w, CAIRN_P_ROUND, over(w, times(w, x[0], up), down));
    return over(w, times(w, whole, down), up);
}

/* Common powers have entries of their own, numbered after the public functions. */
enum {
    FIRST_POWER = CAIRN_FUNCTION_COUNT,
    POWER_1 = FIRST_POWER,
    POWER_2,
    POWER_3,
    POWER_HALF,
    POWER_MINUS_HALF,
    POWER_MINUS_1,
    POWER_MINUS_2
};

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
    [CAIRN_FRAC] = {"frac", 1, 1, FLOATS, BY(fraction)},
    [CAIRN_SIGNBIT] = {"signbit", 1, 1, TO_BOOL, BY(sign_bit)},
    [CAIRN_COPYSIGN] = {"copysign", 2, 2, TO_FLOAT, IS(COPYSIGN)},
    [CAIRN_NEXTAFTER] = {"nextafter", 2, 2, FLOATS | CAIRN_REFUSES_16_BITS, IS(NEXTAFTER)},
    [CAIRN_FMOD] = {"fmod", 2, 2, NUMBERS, BY(truncated_remainder)},
    [CAIRN_FMAX] = {"fmax", 2, 2, ANY, BY(larger_number)},
    [CAIRN_FMIN] = {"fmin", 2, 2, ANY, BY(smaller_number)},
    [CAIRN_HEAVISIDE] = {"heaviside", 2, 2, ANY, BY(heaviside)},
    [CAIRN_LEFT_SHIFT] = {"left_shift", 2, 2, CAIRN_TAKES_INTEGER, IS(SHIFT_LEFT)},
    [CAIRN_RIGHT_SHIFT] = {"right_shift", 2, 2, CAIRN_TAKES_INTEGER, IS(SHIFT_RIGHT_SIGNED)},
    [CAIRN_NAN_TO_NUM] = {"nan_to_num", 4, 1, FLOATS, BY(nan_to_number)},
    [CAIRN_ROUND_DECIMALS] = {"round", 2, 1, FLOATS, BY(round_to_decimals)},
    [POWER_1] = {"pow", 2, 2, NUMBERS, BY(itself)},
    [POWER_2] = {"pow", 2, 2, NUMBERS, BY(square)},
    [POWER_3] = {"pow", 2, 2, NUMBERS, BY(cube)},
    [POWER_HALF] = {"pow", 2, 2, FLOATS, IS(SQRT)},
    [POWER_MINUS_HALF] = {"pow", 2, 2, FLOATS, BY(inverse_root)},
    [POWER_MINUS_1] = {"pow", 2, 2, FLOATS, BY(inverse)},
    [POWER_MINUS_2] = {"pow", 2, 2, FLOATS, BY(inverse_square)},
};

int cairn_find_power(double exponent, bool floating) {
    static const double exponents[] = {1, 2, 3, 0.5, -0.5, -1, -2};
    for (int i = 0; i < CAIRN_LENGTH(exponents); i++)
        if (exponent == exponents[i] &&
            (floating || (functions[FIRST_POWER + i].flags & CAIRN_TAKES_INTEGER)))
            return FIRST_POWER + i;
    return CAIRN_POW;
}

const cairn_function_entry *cairn_function_at(int number) {
    if (functions[number].name)
        return &functions[number];
    return cairn_activations[number].name ? &cairn_activations[number]
                                          : &cairn_transcendental[number];
}
