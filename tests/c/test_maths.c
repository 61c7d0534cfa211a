/* Cairn's own maths, against the C library's in higher precision. */
#include <float.h>

#include "cpu/simd/isa.h"
#include "cpu/simd/maths.h"
#include "support.h"

enum { BATCH = 4099, STRIDE = 509, LONG_STRIDE = 16381 };

static void apply(cairn_primitive primitive, cairn_type type, void *out, const void *in) {
    cairn_cpu_isa->loops->of[primitive][type](out, in, NULL, NULL, BATCH);
}

/* Over floats spread through every exponent, with both signs, infinities and NaNs. */
static double worst_ulps(cairn_primitive primitive, double (*exact)(double), int stride) {
    static const float edges[] = {0.0F, -0.0F, INFINITY, -INFINITY, NAN, FLT_MAX, FLT_TRUE_MIN, 1};
    static float in[BATCH];
    static float out[BATCH];
    double worst = 0;
    for (uint64_t bits = 0; bits <= UINT32_MAX;) {
        for (int i = 0; i < BATCH; i++, bits += stride)
            in[i] = i < CAIRN_LENGTH(edges) ? edges[i] : maths_float((uint32_t)bits);
        apply(primitive, CAIRN_F32, out, in);
        for (int i = 0; i < BATCH; i++) {
            double wanted = exact(in[i]);
            if (!isfinite((float)wanted)) {
                assert_true(isnan(wanted) ? isnan(out[i]) : out[i] == (float)wanted);
                continue;
            }
            double ulp =
                wanted == 0 ? FLT_TRUE_MIN : fmax(ldexp(1, ilogb(wanted) - 23), FLT_TRUE_MIN);
            assert_false(isnan(out[i]));
            worst = fmax(worst, fabs(out[i] - wanted) / ulp);
        }
    }
    return worst;
}

/* Two steps of Newton's method, from the value under test, leave none of its error. */
static double inverse_erf(double y) {
    if (!(fabs(y) < 1))
        return fabs(y) == 1 ? y * INFINITY : NAN;
    double x = maths_erfinv((float)y);
    for (int step = 0; step < 2; step++)
        x -= (erf(x) - y) / (M_2_SQRTPI * exp(-x * x));
    return x;
}

TEST(float_functions_keep_to_their_error_bounds) {
    const struct {
        const char *name;
        cairn_primitive primitive;
        double (*exact)(double);
        double ulps;
        int stride;
    } rows[] = {{"exp", CAIRN_P_EXP, exp, 2, STRIDE},
                {"log", CAIRN_P_LOG, log, 2, STRIDE},
                {"tanh", CAIRN_P_TANH, tanh, 2, STRIDE},
                {"erf", CAIRN_P_ERF, erf, 2, STRIDE},
                {"expm1", CAIRN_P_EXPM1, expm1, 2, STRIDE},
                {"log1p", CAIRN_P_LOG1P, log1p, 3, LONG_STRIDE},
                {"atan", CAIRN_P_ATAN, atan, 2, LONG_STRIDE},
                {"asin", CAIRN_P_ASIN, asin, 3, LONG_STRIDE},
                {"acos", CAIRN_P_ACOS, acos, 2, LONG_STRIDE},
                {"erfc", CAIRN_P_ERFC, erfc, 5, LONG_STRIDE},
                {"erfinv", CAIRN_P_ERFINV, inverse_erf, 5, LONG_STRIDE}};
    for (int i = 0; i < CAIRN_LENGTH(rows); i++) {
        double worst = worst_ulps(rows[i].primitive, rows[i].exact, rows[i].stride);
        print_message("%s: %.2f ulps\n", rows[i].name, worst);
        assert_true(worst <= rows[i].ulps);
    }
}

TEST(the_double_logarithm_is_within_two_ulps) {
    static double in[BATCH];
    static double out[BATCH];
    for (int power = -1074; power<1024; power += power> - 4 && power < 4 ? 1 : 67) {
        for (int i = 0; i < BATCH; i++)
            in[i] = ldexp(1 + (double)i / BATCH, power);
        apply(CAIRN_P_LOG, CAIRN_F64, out, in);
        for (int i = 0; i < BATCH; i++)
            assert_true(fabsl(out[i] - logl(in[i])) <= 2 * DBL_EPSILON * fabsl(logl(in[i])));
    }
}

TEST(normal_values_invert_the_distribution) {
    static int32_t in[BATCH];
    static float out[BATCH];
    for (int i = 0; i < BATCH; i++)
        in[i] = (int32_t)(pow(0x1p31, (double)i / (BATCH - 1)) - 1) | (i % 2 ? INT32_MIN : 0);
    apply(CAIRN_P_NORMAL, CAIRN_I32, out, in);
    for (int i = 0; i < BATCH; i++) {
        double outside = ((in[i] & INT32_MAX) + 0.5) * 0x1p-31;
        assert_true(fabs(erfc(fabsf(out[i]) / sqrt(2)) / outside - 1) < 2e-5);
        assert_int_equal(out[i] < 0, i % 2);
    }
}

static double half_value(int bits, int fraction_bits, int bias) {
    int exponent = bits >> fraction_bits;
    int fraction = bits & ((1 << fraction_bits) - 1);
    return ldexp(exponent ? fraction + (1 << fraction_bits) : fraction,
                 (exponent ? exponent : 1) - bias - fraction_bits);
}

/* Each value, each midpoint and its two neighbours, through both the vector and the scalar code. */
static void check_half(cairn_dtype dtype, int fraction_bits, int bias) {
    enum { COUNT = 17 };
    const cairn_grid grid = cairn_run_of(COUNT, 1);
    for (int bits = 0; bits < (2 * bias + 1) << fraction_bits; bits++) {
        float own = (float)half_value(bits, fraction_bits, bias);
        float middle = (float)((own + half_value(bits + 1, fraction_bits, bias)) / 2);
        const float given[] = {-own, nextafterf(middle, 0), middle, nextafterf(middle, INFINITY)};
        const int wanted[] = {bits | 0x8000, bits, bits + bits % 2, bits + 1};
        for (int kind = 0; kind < 4; kind++) {
            float values[COUNT];
            uint16_t halves[COUNT];
            for (int i = 0; i < COUNT; i++)
                values[i] = given[kind];
            cairn_cpu_isa->transfers->store[dtype](halves, values, &grid);
            assert_true(halves[0] == wanted[kind] && halves[COUNT - 1] == wanted[kind]);
            cairn_cpu_isa->transfers->load[dtype](values, halves, &grid);
            assert_true(kind > 0 || (values[0] == -own && values[COUNT - 1] == -own));
        }
    }
}

TEST(halves_round_to_the_nearest_even) {
    check_half(CAIRN_FLOAT16, 10, 15);
    check_half(CAIRN_BFLOAT16, 7, 127);
}

MAIN(CASE(float_functions_keep_to_their_error_bounds),
     CASE(the_double_logarithm_is_within_two_ulps), CASE(normal_values_invert_the_distribution),
     CASE(halves_round_to_the_nearest_even))
