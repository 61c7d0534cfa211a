/* Pooling, interpolation, padding and channel norms, on each instruction set and in each layout. */
#include "support.h"

enum { SAMPLES = 2, CHANNELS = 69, HEIGHT = 7, WIDTH = 19, PLANES = SAMPLES * CHANNELS };
enum { ROW_MAJOR, CHANNELS_LAST, MIRRORED, LAYOUTS };

static cairn_tensor image(cairn_dtype dtype, int64_t height, int64_t width, int layout) {
    cairn_tensor made =
        (dtype == CAIRN_INT64 ? empty : normal)(dtype, SHAPE(SAMPLES, CHANNELS, height, width));
    if (layout == CHANNELS_LAST) {
        made.strides[1] = 1;
        made.strides[2] *= CHANNELS;
        made.strides[3] = CHANNELS;
    } else if (layout == MIRRORED) {
        made.offset += width - 1;
        made.strides[3] = -1;
    }
    return made;
}

static double dot(const cairn_tensor *a, const cairn_tensor *b) {
    const double *x = values_of(a);
    const double *y = values_of(b);
    double sum = 0;
    for (int64_t i = 0; i < cairn_view_count(a); i++)
        sum += x[i] * y[i];
    return sum;
}

/* For a linear map, the gradient is the transposed map: <f(x), g> = <x, f'(g)>. */
static void expect_transposed(const cairn_tensor *x, const cairn_tensor *out,
                              const cairn_tensor *grad_out, const cairn_tensor *grad_input) {
    assert_true(fabs(dot(out, grad_out) - dot(x, grad_input)) < 1e-3);
    assert_true(dot(grad_input, grad_input) > 1);
}

static void pool_in_loops(const double *plane, int64_t row, int64_t column, double *largest,
                          double *index, double *mean) {
    int count = 0;
    *largest = -INFINITY;
    for (int64_t h = cairn_max(2 * row - 1, 0); h < cairn_min(2 * row + 2, HEIGHT); h++) {
        for (int64_t w = column; w < cairn_min(column + 2, WIDTH); w++, count++) {
            double x = plane[h * WIDTH + w];
            *index = x > *largest ? (double)(h * WIDTH + w) : *index;
            *largest = fmax(x, *largest);
            *mean += x;
        }
    }
    *mean /= count;
}

TEST(pooling_agrees_with_plain_loops_between_any_layouts) {
    enum { ROWS = 4, COUNT = PLANES * ROWS * WIDTH };
    for (int layouts = 0; layouts < 2 * LAYOUTS; layouts++) {
        int from = layouts % LAYOUTS;
        int to = (from + layouts / LAYOUTS) % LAYOUTS;
        cairn_dtype dtype = from == to ? CAIRN_FLOAT32 : CAIRN_FLOAT16;
        cairn_tensor x = image(dtype, HEIGHT, WIDTH, from);
        cairn_tensor out = image(dtype, ROWS, WIDTH, to);
        cairn_tensor indices = image(CAIRN_INT64, ROWS, WIDTH, to);
        const double *values = values_of(&x);
        double *wanted[] = {zeros(COUNT), zeros(COUNT), zeros(COUNT)};
        for (int64_t i = 0; i < COUNT; i++)
            pool_in_loops(values + i / WIDTH / ROWS * HEIGHT * WIDTH, i / WIDTH % ROWS, i % WIDTH,
                          &wanted[0][i], &wanted[1][i], &wanted[2][i]);
        cairn_pooling pooling = {.taps = {3, 2},
                                 .stride = {2, 1},
                                 .padding = {1, 0},
                                 .dilation = {1, 1},
                                 .indices = &indices};
        OK(cairn_pooling_forward(stream, &out, &x, &pooling));
        CLOSE(&out, wanted[0], 0);
        CLOSE(&indices, wanted[1], 0);

        const double *pull = values_of(&out);
        double *gradient = zeros(cairn_view_count(&x));
        for (int64_t i = 0; i < COUNT; i++)
            gradient[i / WIDTH / ROWS * HEIGHT * WIDTH + (int64_t)wanted[1][i]] += pull[i];
        cairn_tensor grad = image(dtype, HEIGHT, WIDTH, from);
        OK(cairn_pooling_backward(stream, &grad, &out, &pooling));
        CLOSE(&grad, gradient, 1e-3);

        pooling.kind = CAIRN_AVERAGE_POOLING;
        pooling.indices = NULL;
        OK(cairn_pooling_forward(stream, &out, &x, &pooling));
        CLOSE(&out, wanted[2], 1e-3);
        free_tensors();
    }
}

TEST(linear_interpolation_keeps_a_ramp_straight) {
    cairn_tensor ramp = holding((const double[]){1, 4, 7}, CAIRN_FLOAT32, SHAPE(1, 1, 3));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, 1, 7));
    const cairn_interpolation linear = {.mode = CAIRN_LINEAR, .align_corners = true};
    OK(cairn_interpolate(stream, &out, &ramp, &linear));
    CLOSE(&out, ((const double[]){1, 2, 3, 4, 5, 6, 7}), 1e-6);
}

TEST(circular_padding_wraps_round_what_is_left_after_cropping) {
    cairn_tensor x = holding((const double[]){1, 2, 3, 4}, CAIRN_INT32, SHAPE(4));
    cairn_tensor out = empty(CAIRN_INT32, SHAPE(5));
    const cairn_value none = cairn_integer_value(0);
    OK(cairn_pad(stream, &out, &x, CAIRN_PAD_CIRCULAR, (const int64_t[]){2}, none));
    CLOSE(&out, ((const double[]){2, 3, 1, 2, 3}), 0);
    OK(cairn_pad(stream, &out, &x, CAIRN_PAD_CIRCULAR, (const int64_t[]){-1}, none));
    CLOSE(&out, ((const double[]){2, 3, 4, 2, 3}), 0);
}

TEST(gradients_are_the_transposed_maps) {
    const int64_t before[] = {0, 0, -2, 5};
    for (int i = 0; i < 4; i++) {
        cairn_tensor x = image(CAIRN_FLOAT32, HEIGHT, WIDTH, i % LAYOUTS);
        cairn_tensor grad = image(CAIRN_FLOAT32, HEIGHT, WIDTH, i % LAYOUTS);
        cairn_tensor out = image(CAIRN_FLOAT32, 6, 27, i % LAYOUTS);
        cairn_tensor pull = image(CAIRN_FLOAT32, 6, 27, i % LAYOUTS);
        const cairn_interpolation interpolation = {.mode = (cairn_interpolation_mode)i};
        OK(cairn_interpolate(stream, &out, &x, &interpolation));
        OK(cairn_interpolate_backward(stream, &grad, &pull, &interpolation));
        expect_transposed(&x, &out, &pull, &grad);
        OK(cairn_pad(stream, &out, &x, (cairn_padding_mode)i, before, cairn_integer_value(0)));
        OK(cairn_pad_backward(stream, &grad, &pull, (cairn_padding_mode)i, before));
        expect_transposed(&x, &out, &pull, &grad);
        free_tensors();
    }
}

TEST(group_norm_works_in_place) {
    enum { GROUPS = 3, LENGTH = CHANNELS / GROUPS * HEIGHT * WIDTH };
    cairn_tensor x = image(CAIRN_FLOAT32, HEIGHT, WIDTH, CHANNELS_LAST);
    cairn_tensor mean = empty(CAIRN_FLOAT32, SHAPE(SAMPLES, GROUPS));
    cairn_tensor rstd = empty(CAIRN_FLOAT32, SHAPE(SAMPLES, GROUPS));
    double *wanted = values_of(&x);
    for (double *row = wanted; row < wanted + cairn_view_count(&x); row += LENGTH) {
        double centre = 0;
        double variance = 0;
        for (int i = 0; i < LENGTH; i++)
            centre += row[i] / LENGTH;
        for (int i = 0; i < LENGTH; i++)
            variance += pow(row[i] - centre, 2) / LENGTH;
        for (int i = 0; i < LENGTH; i++)
            row[i] = (row[i] - centre) / sqrt(variance + 0.5);
    }
    const cairn_channel_norm norm = {
        .input = &x, .groups = GROUPS, .epsilon = 0.5, .mean = &mean, .rstd = &rstd};
    OK(cairn_channel_norm_forward(stream, &x, &norm));
    CLOSE(&x, wanted, 1e-6);
}

TEST(bad_arguments_are_named) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(2, 6, 3));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(2, 6, 9));
    cairn_tensor fewer = sliced(out, 1, 0, 5);
    const cairn_pooling adaptive = {.is_adaptive = true};
    REFUSED(cairn_pooling_forward(stream, &fewer, &x, &adaptive), "same batch and channels");
    REFUSED(cairn_pooling_forward(stream, &out, &x, &(cairn_pooling){0}), "taps should be from 1");
    REFUSED(cairn_pooling_backward(stream, &x, &out, &adaptive), "needs the indices");
    REFUSED(cairn_interpolate(stream, &out, &x, &(cairn_interpolation){.scales = {-2}}), "not -2");
    REFUSED(cairn_pad(stream, &out, &x, CAIRN_PAD_REFLECT, (const int64_t[]){0, 0, 3},
                      cairn_integer_value(0)),
            "padded by 2 at most, not 3");
    REFUSED(cairn_pixel_shuffle(stream, &out, &x, 3, false), "a factor of 3");
    REFUSED(cairn_channel_shuffle(stream, &x, &x, 4), "6 channels do not make 4");
    REFUSED(cairn_channel_norm_forward(stream, &x, &(cairn_channel_norm){.input = &x}),
            "both running statistics");
}

MAIN(CASE(pooling_agrees_with_plain_loops_between_any_layouts),
     CASE(linear_interpolation_keeps_a_ramp_straight),
     CASE(circular_padding_wraps_round_what_is_left_after_cropping),
     CASE(gradients_are_the_transposed_maps), CASE(group_norm_works_in_place),
     CASE(bad_arguments_are_named))
