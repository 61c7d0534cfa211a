/* A row goes into up to 64 lanes, whose upper half is then combined into the lower, so a sum has
 * the same bits at every vector width. */
#include "cpu/simd/folds.h"

#include "cpu/simd/parts.h"

/* A longer row is halved first, which keeps a sum accurate. */
enum { MOST_LANES = 64, LONGEST_ROW = 4096 };

ALWAYS_INLINE float sum_of(const float *row, int64_t length, int lanes) {
    vec sums[MOST_LANES / VEC_LANES];
    const int64_t count = lanes / VEC_LANES;
    UNROLLED for (int64_t i = 0; i < count; i++) sums[i] = vec_load(row + i * VEC_LANES);
    for (int64_t done = lanes; done < length; done += lanes) {
        UNROLLED for (int64_t i = 0; i < count; i++) sums[i] +=
            vec_load(row + done + i * VEC_LANES);
    }
    UNROLLED for (int64_t half = count / 2; half > 0; half /= 2) {
        UNROLLED for (int64_t i = 0; i < half; i++) sums[i] += sums[i + half];
    }
    return vec_sum(sums[0]);
}

static float long_sum(const float *row, int64_t length) {
    return length <= LONGEST_ROW
               ? sum_of(row, length, MOST_LANES)
               : long_sum(row, length / 2) + long_sum(row + length / 2, length / 2);
}

ALWAYS_INLINE bool is_all_nan(const float *row, int64_t length) {
    int64_t i = 0;
    while (i < length && __builtin_isnan(row[i]))
        i++;
    return i == length;
}

/* vec_max gives its second argument if the first is NaN. */
ALWAYS_INLINE float extreme_of(const float *row, int64_t length, cairn_fold fold) {
    const bool is_least = fold == CAIRN_FOLD_MIN || fold == CAIRN_FOLD_MIN_NUMBER;
    enum { COUNT = CAIRN_LEAST_FOLDED / VEC_LANES };
    vec best[COUNT];
    vec_bits nans = {0};
    UNROLLED for (int i = 0; i < COUNT; i++) best[i] = vec_splat(-__builtin_inff());
    for (int64_t done = 0; done < length; done += CAIRN_LEAST_FOLDED) {
        UNROLLED for (int64_t i = 0; i < COUNT; i++) {
            const vec values = vec_load(row + done + i * VEC_LANES);
            best[i] = vec_max(is_least ? -values : values, best[i]);
            nans -= (vec_bits)(values != values); /* NOLINT(misc-redundant-expression) */
        }
    }
    UNROLLED for (int i = 1; i < COUNT; i++) best[0] = vec_max(best[i], best[0]);
    const float largest = vec_largest(best[0]);
    if (fold >= CAIRN_FOLD_MAX ? vec_sum_bits(nans) != 0
                               : largest == -__builtin_inff() && is_all_nan(row, length))
        return __builtin_nanf("");
    return is_least ? -largest : largest;
}

void ISA(fold)(int fold, float *out, const float *in, int64_t rows, int64_t columns) {
#define EACH_ROW(result)                                                                           \
    for (const float *row = in; row < in + rows * columns; row += columns)                         \
    *out++ = (result)
    if (fold == CAIRN_FOLD_MAX_NUMBER)
        EACH_ROW(extreme_of(row, columns, CAIRN_FOLD_MAX_NUMBER));
    else if (fold == CAIRN_FOLD_MIN_NUMBER)
        EACH_ROW(extreme_of(row, columns, CAIRN_FOLD_MIN_NUMBER));
    else if (fold == CAIRN_FOLD_MAX)
        EACH_ROW(extreme_of(row, columns, CAIRN_FOLD_MAX));
    else if (fold == CAIRN_FOLD_MIN)
        EACH_ROW(extreme_of(row, columns, CAIRN_FOLD_MIN));
    else if (columns < MOST_LANES)
        EACH_ROW(sum_of(row, columns, CAIRN_LEAST_FOLDED));
    else if (columns <= LONGEST_ROW)
        EACH_ROW(sum_of(row, columns, MOST_LANES));
    else
        EACH_ROW(long_sum(row, columns));
#undef EACH_ROW
}
