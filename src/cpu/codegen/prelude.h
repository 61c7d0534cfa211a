/* The start of each fused loop's source. The build embeds this file, with the text of each header
 * in place of its #include. */
#include "cpu/codegen/scalars.h"

/* The same layout as cairn_loop_argument. */
typedef struct arg {
    char *at;
    I64 down, across;
} arg;

/* A row is computed a strip at a time, and each strip is then reduced into the lanes. */
enum { LANES = 16, STRIP = 256 };

/* Reduces in the order that cairn_reduction_order fixes. A maximum or minimum is exact, so its
 * lanes keep the values' own type; sums and products accumulate in the wide one. */
#define DEFINE_REDUCTION(name, Value, Lane, Wide, identity, expression)                            \
    typedef Value name##_value;                                                                    \
    typedef Lane name##_lane;                                                                      \
    ALWAYS_INLINE Wide name##_identity(void) {                                                     \
        return identity;                                                                           \
    }                                                                                              \
    ALWAYS_INLINE Wide name##_wide(Wide a, Wide b) {                                               \
        return (Wide)(expression);                                                                 \
    }                                                                                              \
    ALWAYS_INLINE Lane name##_join(Lane a, Lane b) {                                               \
        return (Lane)(expression);                                                                 \
    }                                                                                              \
    ALWAYS_INLINE void name##_start(Lane lanes[LANES], const Wide *kept, int first) {              \
        SIMD                                                                                       \
        for (int i = 0; i < LANES; i++)                                                            \
            lanes[i] = identity;                                                                   \
        if (!first) {                                                                              \
            SIMD                                                                                   \
            for (int i = 0; i < LANES; i++)                                                        \
                lanes[i] = (Lane)kept[i];                                                          \
        }                                                                                          \
    }                                                                                              \
    ALWAYS_INLINE void name##_add(Lane lanes[LANES], Value strip[STRIP], I64 count) {              \
        for (I64 i = count; i % LANES != 0; i++)                                                   \
            strip[i] = identity;                                                                   \
        for (I64 done = 0; done < count; done += LANES) {                                          \
            SIMD                                                                                   \
            for (int i = 0; i < LANES; i++)                                                        \
                lanes[i] = name##_join(lanes[i], strip[done + i]);                                 \
        }                                                                                          \
    }                                                                                              \
    ALWAYS_INLINE void name##_end(Lane lanes[LANES], Wide kept[LANES], Wide result[1], int last) { \
        Lane eight[8], four[4];                                                                    \
        if (!last) {                                                                               \
            SIMD                                                                                   \
            for (int i = 0; i < LANES; i++)                                                        \
                kept[i] = lanes[i];                                                                \
            return;                                                                                \
        }                                                                                          \
        SIMD                                                                                       \
        for (int i = 0; i < 8; i++)                                                                \
            eight[i] = name##_join(lanes[i], lanes[i + 8]);                                        \
        SIMD                                                                                       \
        for (int i = 0; i < 4; i++)                                                                \
            four[i] = name##_join(eight[i], eight[i + 4]);                                         \
        *result = name##_join(name##_join(four[0], four[2]), name##_join(four[1], four[3]));       \
    }

#define DEFINE_FLOAT_REDUCTIONS(Value)                                                             \
    DEFINE_REDUCTION(sum_##Value, Value, F64, F64, 0, a + b)                                       \
    DEFINE_REDUCTION(product_##Value, Value, F64, F64, 1, a *b)                                    \
    DEFINE_REDUCTION(max_##Value, Value, Value, F64, -__builtin_inff(),                            \
                     ((a < b) | (b != b)) ? b : a)                                                 \
    DEFINE_REDUCTION(min_##Value, Value, Value, F64, __builtin_inff(), ((a > b) | (b != b)) ? b : a)

#define DEFINE_INTEGER_REDUCTIONS(Value, most)                                                     \
    DEFINE_REDUCTION(sum_##Value, Value, I64, I64, 0, (uint64_t)a + (uint64_t)b)                   \
    DEFINE_REDUCTION(product_##Value, Value, I64, I64, 1, (uint64_t)a *(uint64_t)b)                \
    DEFINE_REDUCTION(max_##Value, Value, Value, I64, -(most)-1, a < b ? b : a)                     \
    DEFINE_REDUCTION(min_##Value, Value, Value, I64, most, a > b ? b : a)

DEFINE_FLOAT_REDUCTIONS(F32)
DEFINE_FLOAT_REDUCTIONS(F64)
DEFINE_INTEGER_REDUCTIONS(I32, INT32_MAX)
DEFINE_INTEGER_REDUCTIONS(I64, INT64_MAX)
