/* Elementwise functions, pointwise losses, masks and loss scaling, against plain loops. */
#include "support.h"

enum { COUNT = 301 };

static double hardswish(double x) {
    return x * fmin(fmax(x + 3, 0), 6) / 6;
}

static double mish(double x) {
    return x * tanh(log1p(exp(x)));
}

TEST(functions_match_the_c_librarys) {
    const struct {
        cairn_function function;
        double (*one)(double);
        double (*two)(double, double);
    } rows[] = {{CAIRN_HARDSWISH, hardswish, NULL},
                {CAIRN_MISH, mish, NULL},
                {CAIRN_TAN, tan, NULL},
                {CAIRN_SINH, sinh, NULL},
                {CAIRN_COSH, cosh, NULL},
                {CAIRN_ASINH, asinh, NULL},
                {CAIRN_EXP2, exp2, NULL},
                {CAIRN_ERFC, erfc, NULL},
                {CAIRN_ATAN2, NULL, atan2},
                {CAIRN_HYPOT, NULL, hypot},
                {CAIRN_FMOD, NULL, fmod},
                {CAIRN_NEXTAFTER, NULL, nextafter}};
    for (cairn_dtype dtype = CAIRN_FLOAT32; dtype <= CAIRN_FLOAT64; dtype++) {
        cairn_tensor x = normal(dtype, SHAPE(COUNT));
        cairn_tensor y = normal(dtype, SHAPE(COUNT));
        cairn_tensor out = empty(dtype, SHAPE(COUNT));
        const cairn_value inputs[] = {cairn_tensor_value(&x), cairn_tensor_value(&y)};
        const double *xs = values_of(&x);
        const double *ys = values_of(&y);
        double *wanted = zeros(COUNT);
        for (int row = 0; row < CAIRN_LENGTH(rows); row++) {
            for (int i = 0; i < COUNT; i++)
                wanted[i] = rows[row].one ? rows[row].one(xs[i]) : rows[row].two(xs[i], ys[i]);
            OK(cairn_map(stream, rows[row].function, &out, inputs, rows[row].one ? 1 : 2));
            CLOSE(&out, wanted, dtype == CAIRN_FLOAT32 ? 1e-6 : 1e-14);
        }
    }
}

TEST(cross_entropy_with_logits_weighs_its_positives) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(COUNT));
    cairn_tensor y = normal(CAIRN_FLOAT32, SHAPE(COUNT));
    cairn_tensor three = holding((double[]){3}, CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor loss = empty(CAIRN_FLOAT32, 0, (int64_t[]){0});
    cairn_tensor grad = empty(CAIRN_FLOAT32, SHAPE(COUNT));
    const double *xs = values_of(&x);
    const double *ys = values_of(&y);
    double *slopes = zeros(COUNT);
    double mean = 0;
    for (int i = 0; i < COUNT; i++) {
        double p = 1 / (1 + exp(-xs[i]));
        mean -= (3 * ys[i] * log(p) + (1 - ys[i]) * log(1 - p)) / COUNT;
        slopes[i] = (1 - ys[i]) * p - 3 * ys[i] * (1 - p);
    }
    cairn_pointwise_loss given = {
        CAIRN_BCE_WITH_LOGITS_LOSS, &x, &y, NULL, &three, 0, CAIRN_LOSS_MEAN};
    OK(cairn_pointwise_loss_forward(stream, &loss, &given));
    CLOSE(&loss, &mean, 1e-6);
    OK(cairn_fill(stream, &loss, cairn_real_value(COUNT)));
    OK(cairn_pointwise_loss_backward(stream, &grad, &loss, &given));
    CLOSE(&grad, slopes, 2e-6);
    given.kind = CAIRN_MSE_LOSS;
    REFUSED(cairn_pointwise_loss_forward(stream, &loss, &given), "no positive weight");
}

TEST(every_float8_code_that_is_a_number_survives_a_round_trip) {
    cairn_tensor codes = empty(CAIRN_UINT8, SHAPE(256));
    cairn_tensor values = empty(CAIRN_FLOAT32, SHAPE(256));
    for (cairn_float8_format format = 0; format <= CAIRN_FLOAT8_E8M0FNU; format++) {
        static const int ones[] = {0x38, 0x3C, 0x40, 0x40, 0x7F};
        OK(cairn_arange(stream, &codes, cairn_integer_value(0), cairn_integer_value(1)));
        OK(cairn_float8_decode(stream, format, &values, &codes));
        OK(cairn_float8_encode(stream, format, &codes, &values));
        const double *decoded = values_of(&values);
        const double *encoded = values_of(&codes);
        assert_true(decoded[ones[format]] == 1);
        for (int code = 0; code < 256; code++)
            assert_true(isnan(decoded[code]) || encoded[code] == code);
    }
    REFUSED(cairn_float8_encode(stream, CAIRN_FLOAT8_E5M2, &values, &values), "should be uint8");
}

static cairn_status provide_pairs(void *context, int64_t rows, cairn_tensor *out) {
    *out = *(cairn_tensor *)context = empty(CAIRN_INT64, SHAPE(rows, 2));
    return CAIRN_OK;
}

TEST(nonzero_lists_coordinates_in_the_callers_tensor) {
    cairn_tensor x = holding((double[]){0, 2, 0, NAN, -0.0, 1}, CAIRN_FLOAT32, SHAPE(2, 3));
    cairn_tensor found;
    x = transposed(x, 0, 1);
    OK(cairn_nonzero(stream, provide_pairs, &found, &x));
    assert_int_equal(found.shape[0], 3);
    CLOSE(&found, ((double[]){0, 1, 1, 0, 2, 1}), 0);
    x.rank = 1;
    REFUSED(cairn_nonzero(stream, provide_pairs, &found, &x), "should have shape");
}

TEST(truths_are_sorted_stably_either_way) {
    cairn_tensor x = holding((double[]){0, 1, 1, 0, 0, 0, 1, 0, 0, 1}, CAIRN_BOOL, SHAPE(10));
    cairn_tensor order = empty(CAIRN_INT64, SHAPE(10));
    OK(cairn_sort(stream, NULL, &order, &x, 0, true));
    CLOSE(&order, ((double[]){1, 2, 6, 9, 0, 3, 4, 5, 7, 8}), 0);
    OK(cairn_sort(stream, NULL, &order, &x, 0, false));
    CLOSE(&order, ((double[]){0, 3, 4, 5, 7, 8, 1, 2, 6, 9}), 0);
}

TEST(an_infinite_gradient_makes_the_scale_back_off) {
    const cairn_tensor grads[] = {holding((double[]){2, 6}, CAIRN_FLOAT16, SHAPE(2)),
                                  holding((double[]){INFINITY}, CAIRN_FLOAT32, SHAPE(1))};
    cairn_tensor scale = holding((double[]){0.5}, CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor found = holding((double[]){0}, CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor streak = holding((double[]){7}, CAIRN_INT32, SHAPE(1));
    OK(cairn_unscale(stream, grads, 2, &found, &scale));
    OK(cairn_update_scale(stream, &scale, &streak, &found, 2, 0.25, 100));
    CLOSE(&grads[0], ((double[]){1, 3}), 0);
    CLOSE(&scale, ((double[]){0.125}), 0);
    CLOSE(&streak, ((double[]){0}), 0);
    REFUSED(cairn_unscale(stream, grads, 2, &streak, &scale), "found_inf should be one float32");
}

MAIN(CASE(functions_match_the_c_librarys), CASE(cross_entropy_with_logits_weighs_its_positives),
     CASE(every_float8_code_that_is_a_number_survives_a_round_trip),
     CASE(nonzero_lists_coordinates_in_the_callers_tensor),
     CASE(truths_are_sorted_stably_either_way), CASE(an_infinite_gradient_makes_the_scale_back_off))
