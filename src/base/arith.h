/* Arithmetic helpers. */
#ifndef CAIRN_BASE_ARITH_H
#define CAIRN_BASE_ARITH_H

#include <stdbool.h>
#include <stdint.h>

#define CAIRN_LENGTH(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { CAIRN_CACHE_LINE = 64 };

static inline int64_t cairn_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}
static inline int64_t cairn_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}
static inline int64_t cairn_abs(int64_t a) {
    return a < 0 ? -a : a;
}

static inline int64_t cairn_clamp(int64_t value, int64_t low, int64_t high) {
    return cairn_max(low, cairn_min(value, high));
}

static inline int64_t cairn_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}
static inline int64_t cairn_round_up(int64_t a, int64_t b) {
    return cairn_ceil_div(a, b) * b;
}

/* Tells 0 from -0, as == does not. */
static inline bool cairn_same_bits(double a, double b) {
    return a == b && !__builtin_signbit(a) == !__builtin_signbit(b);
}

#endif
