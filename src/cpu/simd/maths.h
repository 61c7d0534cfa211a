/* Cairn's own scalar maths. Each function is free of branches, so that a loop over it vectorises,
 * and uses only correctly rounded operations, so that every build gives the same bits.
 *
 * The polynomials are minimax fits, with each coefficient rounded to float before the next is
 * fitted. erfc and erfinv are within 5 units in the last place, log1p and asin within 3, and
 * the other functions of a float within 2. */
#ifndef CAIRN_CPU_SIMD_MATHS_H
#define CAIRN_CPU_SIMD_MATHS_H

#include <stdint.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline, unused))

ALWAYS_INLINE uint32_t maths_bits(float value) {
    return (union {
               float real;
               uint32_t bits;
           }){.real = value}
        .bits;
}

ALWAYS_INLINE float maths_float(uint32_t bits) {
    return (union {
               uint32_t bits;
               float real;
           }){.bits = bits}
        .real;
}

ALWAYS_INLINE uint64_t maths_bits64(double value) {
    return (union {
               double real;
               uint64_t bits;
           }){.real = value}
        .bits;
}

ALWAYS_INLINE double maths_double(uint64_t bits) {
    return (union {
               uint64_t bits;
               double real;
           }){.bits = bits}
        .real;
}

/* Coefficients go from the highest power down. */
ALWAYS_INLINE float maths_polynomial(float x, const float *coefficients, int count) {
    float sum = coefficients[0];
#pragma GCC unroll 16
    for (int i = 1; i < count; i++)
        sum = __builtin_fmaf(sum, x, coefficients[i]);
    return sum;
}

#define MATHS_POLYNOMIAL(x, table) maths_polynomial(x, table, sizeof(table) / sizeof(float))

/* Adding this to a small number rounds it, and leaves the integer in the sum's low bits. */
#define MATHS_ROUNDER 0x1.8p23F

ALWAYS_INLINE float maths_exp_shifted(float x) {
    return __builtin_fmaf(x, 1.44269502F, MATHS_ROUNDER);
}

/* exp(x) / 2^whole, where `whole` is x / log(2), rounded. */
ALWAYS_INLINE float maths_exp_series(float x, float whole) {
    static const float series[] = {0.00138209946F, 0.0083686728F, 0.0416682623F, 0.166665211F,
                                   0.49999994F,    1.0F,          1.0F};
    float rest = __builtin_fmaf(whole, -0.693147182F, x);
    return MATHS_POLYNOMIAL(__builtin_fmaf(whole, 1.90465421e-09F, rest), series);
}

/* For x in [-104, 89]. The scale is applied in two halves, so that the ends of the range work. */
ALWAYS_INLINE float maths_exp_bounded(float x) {
    float shifted = maths_exp_shifted(x);
    int32_t power = (int32_t)(maths_bits(shifted) - maths_bits(MATHS_ROUNDER));
    uint32_t half = (uint32_t)(power >> 1);
    return maths_exp_series(x, shifted - MATHS_ROUNDER) * maths_float((half + 127) << 23) *
           maths_float(((uint32_t)power - half + 127) << 23);
}

/* Chooses by masking, which the compiler cannot turn back into a branch. */
ALWAYS_INLINE float maths_choose(int condition, float chosen, float otherwise) {
    uint32_t mask = 0 - (uint32_t)condition;
    return maths_float((maths_bits(chosen) & mask) | (maths_bits(otherwise) & ~mask));
}

ALWAYS_INLINE float maths_exp(float x) {
    /* Masked scores are common, and a multiplication that underflows is very slow. */
    int vanishes = x < -104.0F;
    float bounded = maths_choose(vanishes, 0.0F, maths_choose(x > 89.0F, 89.0F, x));
    return maths_choose(vanishes, 0.0F, maths_exp_bounded(bounded));
}

/* Half of the result is computed, so that the top of the range works. */
ALWAYS_INLINE float maths_expm1(float x) {
    static const float series[] = {0.00139386882F, 0.00836654659F, 0.0416664258F, 0.166665435F,
                                   0.5F};
    float bounded = maths_choose(x < -20.0F, -20.0F, maths_choose(x > 89.0F, 89.0F, x));
    float shifted = maths_exp_shifted(bounded);
    float whole = shifted - MATHS_ROUNDER;
    float rest =
        __builtin_fmaf(whole, 1.90465421e-09F, __builtin_fmaf(whole, -0.693147182F, bounded));
    float small = __builtin_fmaf(rest * rest, MATHS_POLYNOMIAL(rest, series), rest);
    float scale = maths_float((maths_bits(shifted) - maths_bits(MATHS_ROUNDER) + 126) << 23);
    return maths_choose(whole == 0, __builtin_copysignf(small, x),
                        2.0F * __builtin_fmaf(scale, small, scale - 0.5F));
}

/* log(x * 2^extra), for a positive normal x. */
ALWAYS_INLINE float maths_log_normal(float x, float extra) {
    static const float series[] = {-0.0763426796F, 0.12761344F,   -0.131599322F,
                                   0.142017081F,   -0.166233972F, 0.200012371F,
                                   -0.250008196F,  0.333333313F,  -0.5F};
    const uint32_t root_half = 0x3F3504F3;
    uint32_t moved = maths_bits(x) - root_half;
    float power = (float)((int32_t)moved >> 23) + extra;
    float rest = maths_float((moved & 0x7FFFFF) + root_half) - 1.0F;
    float small = __builtin_fmaf(rest * rest, MATHS_POLYNOMIAL(rest, series), rest);
    return __builtin_fmaf(power, 0.693147182F, __builtin_fmaf(power, -1.90465421e-09F, small));
}

ALWAYS_INLINE float maths_log(float x) {
    int tiny = x < 0x1p-126F;
    float usual =
        maths_log_normal(x * maths_choose(tiny, 0x1p23F, 1.0F), maths_choose(tiny, -23.0F, 0.0F));
    float special =
        maths_choose(x == 0, -__builtin_inff(), maths_choose(x < 0, __builtin_nanf(""), x));
    return maths_choose((x > 0) & (x < __builtin_inff()), usual, special);
}

/* Through the series of atanh, whose coefficients are 2/3, 2/5 and so on. */
ALWAYS_INLINE double maths_log64(double x) {
    const uint64_t root_half = UINT64_C(0x3FE6A09E667F3BCD);
    int tiny = x < 0x1p-1022;
    uint64_t moved = maths_bits64(x * (tiny ? 0x1p52 : 1.0)) - root_half;
    double power = (double)((int32_t)(moved >> 32) >> 20) - (tiny ? 52.0 : 0.0);
    double rest = maths_double((moved & UINT64_C(0xFFFFFFFFFFFFF)) + root_half) - 1.0;
    double ratio = rest / (2.0 + rest);
    double series = 0;
#pragma GCC unroll 11
    for (int odd = 23; odd >= 3; odd -= 2)
        series = __builtin_fma(series, ratio * ratio, 2.0 / odd);
    double small = __builtin_fma(-ratio, __builtin_fma(-series, ratio * ratio, rest), rest);
    double usual = __builtin_fma(power, 0.6931471805599453,
                                 __builtin_fma(power, 2.3190468138462996e-17, small));
    double special = x == 0 ? -__builtin_inf() : (x < 0 ? __builtin_nan("") : x);
    return ((x > 0) & (x < __builtin_inf())) ? usual : special;
}

/* In both, the factor undoes the rounding of 1 + x. */
ALWAYS_INLINE float maths_log1p(float x) {
    float kept = (1.0F + x) - 1.0F;
    float factor = maths_choose(kept == x, 1.0F, x / kept);
    return maths_choose(kept == 0, x, maths_log(1.0F + x) * factor);
}

ALWAYS_INLINE double maths_log1p64(double x) {
    double kept = (1.0 + x) - 1.0;
    double ratio = x / kept;
    double usual = maths_log64(1.0 + x) * (kept == x ? 1.0 : ratio);
    return kept == 0 ? x : usual;
}

/* What rounding takes from pi / 2 is added back first. */
ALWAYS_INLINE float maths_complement(float angle) {
    return 1.57079637F - (angle + 4.37113883e-08F);
}

ALWAYS_INLINE float maths_atan(float x) {
    static const float series[] = {0.00292022014F, -0.0163660422F, 0.0432087891F, -0.0755195245F,
                                   0.106658801F,   -0.142110229F,  0.199937686F,  -0.333331525F};
    float size = __builtin_fabsf(x);
    float slope = maths_choose(size > 1.0F, 1.0F / size, size);
    float square = slope * slope;
    float angle = __builtin_fmaf(slope * square, MATHS_POLYNOMIAL(square, series), slope);
    return __builtin_copysignf(maths_choose(size > 1.0F, maths_complement(angle), angle), x);
}

/* asin(size) up to 0.5, and acos(size) above that, through the half angle. */
ALWAYS_INLINE float maths_small_arc(float size) {
    static const float series[] = {0.042210523F, 0.0241528135F, 0.0454759113F, 0.0749525279F,
                                   0.166667536F};
    float square = maths_choose(size > 0.5F, 0.5F - 0.5F * size, size * size);
    float chord = maths_choose(size > 0.5F, 2.0F * __builtin_sqrtf(square), size);
    return __builtin_fmaf(chord * square, MATHS_POLYNOMIAL(square, series), chord);
}

ALWAYS_INLINE float maths_asin(float x) {
    float size = __builtin_fabsf(x);
    float arc = maths_small_arc(size);
    return __builtin_copysignf(maths_choose(size > 0.5F, maths_complement(arc), arc), x);
}

ALWAYS_INLINE float maths_acos(float x) {
    float size = __builtin_fabsf(x);
    float arc = maths_small_arc(size);
    float far = maths_choose(x < 0, 2.0F * maths_complement(0.5F * arc), arc);
    return maths_choose(size > 0.5F, far, maths_complement(__builtin_copysignf(arc, x)));
}

ALWAYS_INLINE float maths_tanh(float x) {
    static const float series[] = {-0.00571544282F, 0.0206490625F, -0.0537429973F, 0.133314848F,
                                   -0.333332837F};
    float size = __builtin_fabsf(x);
    float square = size * size;
    float near = __builtin_fmaf(size * square, MATHS_POLYNOMIAL(square, series), size);
    float doubled = 2.0F * maths_choose(size > 10.0F, 10.0F, size);
    float far = 1.0F - 2.0F / (maths_exp_bounded(doubled) + 1.0F);
    return __builtin_copysignf(maths_choose(size < 0.625F, near, far), x);
}

/* For x in [-1, 1]. */
ALWAYS_INLINE float maths_erf_series(float x) {
    static const float series[] = {7.92036808e-05F, -0.000803076138F, 0.00519073382F, -0.026855126F,
                                   0.112836182F,    -0.376126289F,    0.128379166F};
    return __builtin_fmaf(x, MATHS_POLYNOMIAL(x * x, series), x);
}

ALWAYS_INLINE float maths_erf(float x) {
    /* log(erfc(1 + t)) */
    static const float tail[] = {8.99255683e-05F, -0.00148068089F, 0.00945244078F, -0.0412621647F,
                                 -0.843172371F,   -2.63896275F,    -1.84960556F};
    float size = __builtin_fabsf(x);
    size = maths_choose(size > 4.0F, 4.0F, size);
    float near = maths_erf_series(size);
    /* This exponential is far from the ends of the range, so one scale does. */
    float power = MATHS_POLYNOMIAL(size - 1.0F, tail);
    float shifted = maths_exp_shifted(power);
    float scale = maths_float((maths_bits(shifted) + 127) << 23);
    float far = __builtin_fmaf(maths_exp_series(power, shifted - MATHS_ROUNDER), -scale, 1.0F);
    return __builtin_copysignf(maths_choose(size < 1.0F, near, far), x);
}

ALWAYS_INLINE float maths_erfc(float x) {
    /* erfc(t) exp(t^2) (t + 2), in (t - 2) / (t + 2) */
    static const float series[] = {
        -4.43264944e-05F, -0.000527847675F, -0.000730983389F, 0.00304109743F, 0.00643835496F,
        -0.0215019565F,   -0.0364367664F,   0.279471368F,     -0.68716085F,   1.02158272F};
    int vanishes = __builtin_fabsf(x) > 10.1F;
    float size = maths_choose(vanishes, 1.0F, __builtin_fabsf(x));
    float square = size * size;
    float scaled = MATHS_POLYNOMIAL((size - 2.0F) / (size + 2.0F), series) / (size + 2.0F);
    scaled = __builtin_fmaf(scaled, __builtin_fmaf(-size, size, square), scaled);
    float far = maths_choose(vanishes, 0.0F, scaled * maths_exp_bounded(-square));
    return maths_choose(size < 0.6F, 1.0F - maths_erf_series(x),
                        maths_choose(x < 0, 2.0F - far, far));
}

/* The distance from the mean within which a normal value lies with probability `inside`, over that
 * probability. `outside` is 1 - inside, and at least 2^-32. */
ALWAYS_INLINE float maths_quantile_factor(float inside, float outside) {
    static const float middle[] = {4.12022345e-08F,  4.91797948e-07F, -5.00202805e-06F,
                                   -6.28709631e-06F, 0.000309204886F, -0.00177275517F,
                                   -0.00590828573F,  0.348802388F,    2.12331367F};
    static const float tail[] = {
        5.49662509e-05F, 2.3055476e-05F,  -0.000434007525F, 0.000724277576F, -0.000868801668F,
        0.0014870367F,   -0.00294685876F, 0.00464497367F,   1.42463684F,     4.7170887F};
    float depth = __builtin_fabsf(maths_log_normal(outside * (1.0F + inside), 0.0F));
    return maths_choose(depth < 5.0F, MATHS_POLYNOMIAL(depth - 2.5F, middle),
                        MATHS_POLYNOMIAL(__builtin_sqrtf(depth) - 3.5F, tail));
}

ALWAYS_INLINE float maths_erfinv(float x) {
    float size = __builtin_fabsf(x);
    float edge = maths_choose(size == 1.0F, __builtin_inff(), __builtin_nanf(""));
    float factor = 0.707106781F * maths_quantile_factor(size, 1.0F - size);
    return x * maths_choose(size < 1.0F, factor, edge);
}

/* The normal quantile. One bit gives the sign, and the other 31 the probability of lying further
 * out, so the values reach 6.3 standard deviations. */
ALWAYS_INLINE float maths_normal(int32_t bits) {
    int32_t low = bits & INT32_MAX;
    float outside = __builtin_fmaf((float)low, 0x1p-31F, 0x1p-32F);
    float inside = __builtin_fmaf((float)(INT32_MAX - low), 0x1p-31F, 0x1p-32F);
    float factor = maths_quantile_factor(inside, outside);
    return maths_float(maths_bits(inside * factor) | ((uint32_t)bits & 0x80000000U));
}

/* In doubles, whose range holds any float's square. An infinity wins even over NaN. */
ALWAYS_INLINE float maths_hypot(float a, float b) {
    int endless =
        (__builtin_fabsf(a) == __builtin_inff()) | (__builtin_fabsf(b) == __builtin_inff());
    return maths_choose(endless, __builtin_inff(),
                        (float)__builtin_sqrt((double)a * a + (double)b * b));
}

/* A clamp passes any NaN on. */
#define MATHS_DEFINE_CLAMPS(Real, suffix)                                                          \
    ALWAYS_INLINE Real maths_clamp##suffix(Real x, Real low, Real high) {                          \
        Real raised = ((x < low) | (low != low)) ? low : x;                                        \
        return ((raised > high) | (high != high)) ? high : raised;                                 \
    }                                                                                              \
    ALWAYS_INLINE Real maths_hardsigmoid##suffix(Real x) {                                         \
        return maths_clamp##suffix(x + 3, 0, 6) * ((Real)1 / 6);                                   \
    }

MATHS_DEFINE_CLAMPS(float, )
MATHS_DEFINE_CLAMPS(double, 64)

ALWAYS_INLINE int64_t maths_quotient(int64_t a, int64_t b) {
    if (b == -1)
        return (int64_t)(0 - (uint64_t)a);
    return b == 0 ? 0 : a / b;
}

ALWAYS_INLINE int64_t maths_remainder(int64_t a, int64_t b) {
    return b == 0 || b == -1 ? 0 : a % b;
}

ALWAYS_INLINE uint64_t maths_multiply_high(int64_t a, int64_t b) {
    return (uint64_t)(__extension__(unsigned __int128)(uint64_t) a * (uint64_t)b >> 64);
}

/* A negative power truncates, as a division would. */
ALWAYS_INLINE uint64_t maths_power(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1)
        return 0;
    uint64_t result = 1;
    uint64_t square = (uint64_t)base;
    for (uint64_t left = (uint64_t)exponent; left; left >>= 1, square *= square)
        result *= left & 1 ? square : 1;
    return result;
}

ALWAYS_INLINE float maths_from_bf16(uint16_t bits) {
    return maths_float((uint32_t)bits << 16);
}

ALWAYS_INLINE uint16_t maths_to_bf16(float value) {
    uint32_t bits = maths_bits(value);
    uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return (uint16_t)(value != value ? 0x7FC0 : rounded);
}

/* Rounds to bfloat16 and back, with no 16-bit value in between to narrow the vectors. */
ALWAYS_INLINE float maths_round_to_bf16(float value) {
    uint32_t bits = maths_bits(value);
    return maths_choose(value != value, maths_float(0x7FC00000),
                        maths_float((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000U));
}

ALWAYS_INLINE float maths_from_f16(uint16_t bits) {
    uint32_t size = bits & 0x7FFFU;
    uint32_t normal = (size << 13) + (size >= 0x7C00 ? 224U << 23 : 112U << 23);
    uint32_t subnormal = maths_bits((float)(int32_t)size * 0x1p-24F);
    return maths_float((size < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
}

ALWAYS_INLINE uint16_t maths_to_f16(float value) {
    float size = __builtin_fabsf(value);
    uint32_t bits = maths_bits(size);
    uint32_t normal = (bits - (112U << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    /* A float near 0.5 has the spacing of float16's subnormals, so the addition does the
     * rounding. */
    uint32_t subnormal = maths_bits(size + 0.5F) - maths_bits(0.5F);
    uint32_t finite = size < 0x1p-14F ? subnormal : normal;
    uint32_t large = value != value ? 0x7E00 : 0x7C00;
    return (uint16_t)((size < 65520.0F ? finite : large) | (maths_bits(value) >> 16 & 0x8000));
}

/* A signed 8-bit float has `kept` bits of fraction. `overflow` is the code that too large a
 * magnitude gets. Where it is 0x80, that code is the only NaN, and there is no -0. */
ALWAYS_INLINE uint32_t maths_to_float8(float value, uint32_t kept, uint32_t bias,
                                       uint32_t overflow) {
    const uint32_t dropped = 23 - kept;
    /* Floats of this size have the spacing of the subnormals, so the addition does the rounding. */
    const float rounder = maths_float((128 - bias + dropped) << 23);
    float size = __builtin_fabsf(value);
    uint32_t bits = maths_bits(size);
    uint32_t normal =
        (bits - ((127 - bias) << 23) + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >>
        dropped;
    uint32_t subnormal = maths_bits(size + rounder) - maths_bits(rounder);
    uint32_t code = bits < (128 - bias) << 23 ? subnormal : normal;
    uint32_t sign = maths_bits(value) >> 24 & 0x80;
    code = code < overflow ? code : overflow;
    if (overflow == 0x80)
        return code == 0 ? 0 : code | sign;
    return (value != value ? 0x7F : code) | sign;
}

/* Each NaN gets the bits that PyTorch gives it. Only the format with 2 bits and -0 has infinities.
 */
ALWAYS_INLINE float maths_from_float8(uint32_t code, uint32_t kept, uint32_t bias,
                                      uint32_t overflow) {
    uint32_t size = code & 0x7F;
    uint32_t moved = size << (23 - kept);
    uint32_t subnormal = maths_bits((float)(int32_t)size * maths_float((128 - bias - kept) << 23));
    uint32_t bits = size < 1U << kept ? subnormal : moved + ((127 - bias) << 23);
    uint32_t sign = (code & 0x80) << 24;
    if (overflow == 0x80)
        return maths_float(code == 0x80 ? 0x7F800001 : bits | sign);
    bits = ((kept == 2) & (size == overflow)) ? 0x7F800000 : bits;
    return maths_float((size > overflow ? moved | 0x7FC00000 : bits) | sign);
}

#endif
