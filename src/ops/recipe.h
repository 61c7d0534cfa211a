/* Helpers for writing recipes: the functions that build a kernel's program (see kernel.h).
 * Arguments are numbered in the order that they were added. */
#ifndef CAIRN_OPS_RECIPE_H
#define CAIRN_OPS_RECIPE_H

#include "ops/kernel.h"

static inline uint64_t variant(const cairn_writer *w) {
    return w->signature.variant;
}

static inline bool has(const cairn_writer *w, int argument) {
    return w->signature.arguments[argument].role != CAIRN_ROLE_ABSENT;
}

static inline cairn_dtype dtype_of(const cairn_writer *w, int argument) {
    return (cairn_dtype)w->signature.arguments[argument].dtype;
}

/* Sets the working type, in which arithmetic is done, to the one that holds this argument's
 * dtype. */
static inline void work_like(cairn_writer *w, int argument) {
    w->type = cairn_dtype_type(dtype_of(w, argument));
}

/* The argument's index among the op's scalars if it is a number, and otherwise among its
 * operands. */
static inline int slot_of(const cairn_writer *w, int argument) {
    const cairn_argument *arguments = w->signature.arguments;
    int slot = 0;
    for (int i = 0; i < argument; i++)
        slot += has(w, i) && (arguments[i].role == CAIRN_ROLE_NUMBER) ==
                                 (arguments[argument].role == CAIRN_ROLE_NUMBER);
    return slot;
}

/* An argument in its own type. */
static inline cairn_ssa raw(cairn_writer *w, int argument) {
    cairn_argument given = w->signature.arguments[argument];
    if (given.role == CAIRN_ROLE_INDEX)
        return cairn_build_index(&w->builder, slot_of(w, argument));
    if (given.role == CAIRN_ROLE_NUMBER)
        return cairn_build_scalar(&w->builder, slot_of(w, argument), cairn_dtype_type(given.dtype));
    return cairn_build_load(&w->builder, slot_of(w, argument), given.dtype, given.level);
}

static inline cairn_ssa as_type(cairn_writer *w, cairn_ssa value, cairn_type type) {
    return cairn_build_cast(&w->builder, value, type);
}

static inline cairn_ssa as_dtype(cairn_writer *w, cairn_ssa value, cairn_dtype dtype) {
    return cairn_build_convert(&w->builder, value, dtype);
}

static inline cairn_ssa working(cairn_writer *w, cairn_ssa value) {
    return as_type(w, value, w->type);
}

static inline cairn_ssa get(cairn_writer *w, int argument) {
    return working(w, raw(w, argument));
}

/* Does nothing for an absent output. */
static inline void put(cairn_writer *w, int argument, cairn_ssa value) {
    cairn_argument given = w->signature.arguments[argument];
    if (has(w, argument))
        cairn_build_store(&w->builder, slot_of(w, argument), given.dtype, given.level, value);
}

static inline cairn_ssa number(cairn_writer *w, double value) {
    return cairn_build_real(&w->builder, value, w->type);
}

static inline cairn_ssa number_like(cairn_writer *w, cairn_ssa other, double value) {
    return cairn_build_real(&w->builder, value, cairn_type_of(&w->builder, other));
}

static inline cairn_ssa unary(cairn_writer *w, cairn_primitive primitive, cairn_ssa a) {
    return cairn_build_apply(&w->builder, primitive, a, 0, 0);
}

static inline cairn_ssa binary(cairn_writer *w, cairn_primitive primitive, cairn_ssa a,
                               cairn_ssa b) {
    return cairn_build_apply(&w->builder, primitive, a, b, 0);
}

#define BINARY_WORD(word, primitive)                                                               \
    static inline cairn_ssa word(cairn_writer *w, cairn_ssa a, cairn_ssa b) {                      \
        return binary(w, CAIRN_P_##primitive, a, b);                                               \
    }
BINARY_WORD(plus, ADD)
BINARY_WORD(minus, SUB)
BINARY_WORD(times, MUL)
BINARY_WORD(over, DIV)
BINARY_WORD(equal, EQ)
BINARY_WORD(unequal, NE)
BINARY_WORD(less, LT)
BINARY_WORD(at_most, LE)
BINARY_WORD(both, AND)
BINARY_WORD(either, OR)
#undef BINARY_WORD

/* a * b + c, rounded once. */
static inline cairn_ssa times_plus(cairn_writer *w, cairn_ssa a, cairn_ssa b, cairn_ssa c) {
    if (!cairn_type_is_float(cairn_type_of(&w->builder, a)))
        return plus(w, times(w, a, b), c);
    return cairn_build_apply(&w->builder, CAIRN_P_FMA, a, b, c);
}

static inline cairn_ssa choose(cairn_writer *w, cairn_ssa condition, cairn_ssa yes, cairn_ssa no) {
    return cairn_build_apply(&w->builder, CAIRN_P_SELECT, yes, no, condition);
}

static inline cairn_ssa truth(cairn_writer *w, cairn_ssa value) {
    return as_dtype(w, value, CAIRN_BOOL);
}

static inline cairn_ssa reciprocal(cairn_writer *w, cairn_ssa value) {
    return over(w, number_like(w, value, 1), value);
}

static inline cairn_ssa sigmoid_divisor(cairn_writer *w, cairn_ssa x) {
    return plus(w, unary(w, CAIRN_P_EXP, unary(w, CAIRN_P_NEG, x)), number(w, 1));
}

/* Reduces the value over its row, in the 64-bit type of the value's kind. */
static inline cairn_ssa reduce_row(cairn_writer *w, cairn_reducer how, cairn_ssa value) {
    return cairn_build_reduce(&w->builder, how, value);
}

static inline cairn_ssa row_sum(cairn_writer *w, cairn_ssa value) {
    return reduce_row(w, CAIRN_REDUCE_SUM, value);
}

/* The row's sum, divided by the real number in argument `count`, in the working type. */
static inline cairn_ssa row_mean(cairn_writer *w, cairn_ssa value, int count) {
    return working(w, over(w, row_sum(w, value), raw(w, count)));
}

static inline void require(cairn_writer *w, cairn_ssa condition, const cairn_failure *failure) {
    cairn_build_check(&w->builder, condition, failure);
}

#endif
