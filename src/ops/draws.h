/* Helpers with which recipes draw random numbers. Stored seeds depend on them, so their results
 * must not change. A random kernel's first two arguments are its output and its row-major
 * counter. */
#ifndef CAIRN_OPS_DRAWS_H
#define CAIRN_OPS_DRAWS_H

#include "ops/recipe.h"

enum { DRAW_OUT, DRAW_COUNTER, DRAW_OWN };

static inline void begin_draw(cairn_kernel *kernel, const char *name, cairn_recipe recipe,
                              uint64_t choice, const cairn_tensor *out, uint32_t reduced) {
    cairn_kernel_begin(kernel, name, recipe, choice, out, reduced);
    cairn_kernel_output(kernel, out, CAIRN_PER_POINT);
    cairn_kernel_counter(kernel, UINT32_MAX);
}

static inline cairn_ssa bits32(cairn_writer *w, int draw) {
    if (w->is_seeded)
        return cairn_build_seeded(&w->builder, slot_of(w, DRAW_COUNTER), draw, w->seed);
    return cairn_build_random(&w->builder, slot_of(w, DRAW_COUNTER), draw);
}

/* Draw `first` is the high half, and the next the low. */
static inline cairn_ssa bits64(cairn_writer *w, int first) {
    cairn_ssa high = as_type(w, bits32(w, first), CAIRN_I64);
    cairn_ssa low = as_type(w, bits32(w, first + 1), CAIRN_I64);
    return either(w, times(w, high, number_like(w, high, 0x1p32)),
                  both(w, low, number_like(w, low, 0x1p32 - 1)));
}

/* The top `count` bits, as a whole number that is not negative. */
static inline cairn_ssa top_bits(cairn_writer *w, cairn_ssa bits, int count) {
    int64_t width = 8 * cairn_type_bytes(cairn_type_of(&w->builder, bits));
    return binary(w, CAIRN_P_SHIFT_RIGHT, bits, number_like(w, bits, (double)(width - count)));
}

/* In [0, 1), with as many bits as the working type holds. */
static inline cairn_ssa unit_uniform(cairn_writer *w, int first) {
    if (w->type == CAIRN_F64)
        return times(w, working(w, top_bits(w, bits64(w, first), 53)), number(w, 0x1p-53));
    return times(w, working(w, top_bits(w, bits32(w, first), 24)), number(w, 0x1p-24));
}

/* Exponential with rate 1, from a uniform value that is neither 0 nor 1. */
static inline cairn_ssa unit_exponential(cairn_writer *w, int first) {
    bool wide = w->type == CAIRN_F64;
    double step = wide ? 0x1p-63 : 0x1p-31;
    cairn_ssa whole = wide ? top_bits(w, bits64(w, first), 63) : top_bits(w, bits32(w, first), 31);
    cairn_ssa uniform = times_plus(w, working(w, whole), number(w, step), number(w, step / 2));
    uniform = binary(w, CAIRN_P_MIN, uniform, number(w, 1 - (wide ? 0x1p-53 : 0x1p-24)));
    return unary(w, CAIRN_P_NEG, unary(w, CAIRN_P_LOG, uniform));
}

#endif
