/* Helpers for writing formulas, and the tables of elementwise functions. */
#ifndef CAIRN_OPS_FORMULA_H
#define CAIRN_OPS_FORMULA_H

#include <math.h>

#include "ops/function_entry.h"
#include "ops/recipe.h"

#define FORMULA(name) static cairn_ssa name(cairn_writer *w, const cairn_ssa *x)

/* An entry's last two fields. */
#define IS(name) NULL, CAIRN_P_##name
#define BY(formula) formula, CAIRN_P_CONSTANT

enum {
    FLOATS = CAIRN_TAKES_FLOAT,
    NUMBERS = CAIRN_TAKES_INTEGER | FLOATS,
    BITS = CAIRN_TAKES_BOOL | CAIRN_TAKES_INTEGER,
    ANY = BITS | FLOATS,
    TO_FLOAT = FLOATS | CAIRN_BECOMES_FLOAT,
    TO_BOOL = ANY | CAIRN_GIVES_BOOL,
    EXACT = CAIRN_KEEPS_NUMBERS
};

static inline bool is_float(const cairn_writer *w) {
    return cairn_type_is_float(w->type);
}
static inline cairn_ssa one_plus(cairn_writer *w, cairn_ssa a) {
    return plus(w, number(w, 1), a);
}
static inline cairn_ssa one_minus(cairn_writer *w, cairn_ssa a) {
    return minus(w, number(w, 1), a);
}
static inline cairn_ssa scaled(cairn_writer *w, double by, cairn_ssa a) {
    return times(w, number(w, by), a);
}
static inline cairn_ssa is_negative(cairn_writer *w, cairn_ssa a) {
    return less(w, a, number(w, 0));
}
static inline cairn_ssa is_positive(cairn_writer *w, cairn_ssa a) {
    return less(w, number(w, 0), a);
}
static inline cairn_ssa is_zero(cairn_writer *w, cairn_ssa a) {
    return equal(w, a, number(w, 0));
}
static inline cairn_ssa magnitude(cairn_writer *w, cairn_ssa a) {
    return unary(w, CAIRN_P_ABS, a);
}
static inline cairn_ssa negated(cairn_writer *w, cairn_ssa a) {
    return unary(w, CAIRN_P_NEG, a);
}
static inline cairn_ssa ternary(cairn_writer *w, cairn_primitive primitive, cairn_ssa a,
                                cairn_ssa b, cairn_ssa c) {
    return cairn_build_apply(&w->builder, primitive, a, b, c);
}
static inline cairn_ssa times_sigmoid(cairn_writer *w, cairn_ssa a, cairn_ssa gate) {
    return w->type == CAIRN_F32 ? binary(w, CAIRN_P_TIMES_SIGMOID, a, gate)
                                : over(w, a, sigmoid_divisor(w, gate));
}
static inline cairn_ssa clamped(cairn_writer *w, cairn_ssa a, cairn_ssa low, cairn_ssa high) {
    return ternary(w, CAIRN_P_CLAMP, a, low, high);
}
static inline cairn_ssa log_sigmoid_of(cairn_writer *w, cairn_ssa a) {
    cairn_ssa small = unary(w, CAIRN_P_EXP, binary(w, CAIRN_P_COPYSIGN, a, number(w, -1)));
    return minus(w, binary(w, CAIRN_P_MIN, number(w, 0), a), unary(w, CAIRN_P_LOG1P, small));
}

#endif
