#include <stdlib.h>

#include "support.h"

/* The spatial axes that a problem lacks come first, and have size 1. */
typedef struct problem {
    int axes;
    int64_t batch, wide_channels, narrow_channels; /* of one group */
    int64_t wide[3], narrow[3], taps[3];
    cairn_convolution how;
} problem;

typedef struct sums {
    double *wide, *narrow, *weight;
} sums;

static uint64_t seed = 1;

static int64_t pick(int64_t low, int64_t high) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    return low + (int64_t)(seed >> 33) % (high - low + 1);
}

static void size_narrow(problem *self) {
    for (int axis = 0; axis < 3; axis++) {
        int own = axis - (3 - self->axes);
        if (own < 0) {
            self->wide[axis] = self->narrow[axis] = self->taps[axis] = 1;
            continue;
        }
        int64_t span = (self->taps[axis] - 1) * self->how.dilation[own] + 1;
        self->wide[axis] = cairn_max(self->wide[axis], span - 2 * self->how.padding[own]);
        self->narrow[axis] =
            (self->wide[axis] + 2 * self->how.padding[own] - span) / self->how.stride[own] + 1;
    }
}

static problem random_problem(void) {
    static const int64_t channels[] = {1, 1, 2, 3, 8, 16, 17, 40, 70};
    problem self = {.axes = (int)pick(1, 3), .batch = pick(1, 3)};
    bool is_depthwise = pick(0, 3) == 0;
    self.how.groups = is_depthwise ? channels[pick(2, 7)] : cairn_max(pick(-2, 3), 1);
    self.how.transposed = pick(0, 2) == 0;
    self.wide_channels = is_depthwise ? 1 : channels[pick(0, 7 - self.axes)];
    self.narrow_channels = is_depthwise ? 1 : channels[pick(0, 9 - self.axes)];
    if (is_depthwise && self.how.groups <= 8 && pick(0, 1))
        self.wide_channels = self.narrow_channels = 1 << pick(1, 3);
    bool is_pointwise = pick(0, 3) == 0;
    for (int axis = 0; axis < 3; axis++) {
        self.wide[axis] = pick(1, self.axes == 1 ? 70 : 18 / self.axes);
        self.taps[axis] = is_pointwise ? 1 : pick(1, 5 - self.axes);
        self.how.stride[axis] = cairn_max(pick(-2, 4), 1);
        self.how.dilation[axis] = cairn_max(pick(-3, 4), 1);
        self.how.padding[axis] = is_pointwise ? 0 : cairn_max(pick(-1, 3), 0);
    }
    size_narrow(&self);
    return self;
}

static problem square_problem(int64_t batch, int64_t inputs, int64_t outputs, int64_t height,
                              int64_t width) {
    problem self = {2,
                    batch,
                    inputs,
                    outputs,
                    {1, height, width},
                    .taps = {1, 3, 3},
                    .how = {{1, 1}, {1, 1}, {1, 1}, .groups = 1}};
    size_narrow(&self);
    return self;
}

typedef enum layout { PLANES, CHANNELS_LAST, WITH_GAPS } layout;

static cairn_tensor tensor_for(const problem *self, cairn_dtype dtype, int64_t first,
                               int64_t second, const int64_t *spatial, layout order) {
    const int rank = self->axes + 2;
    int64_t shape[5] = {first, second};
    memcpy(shape + 2, spatial + 3 - self->axes, (size_t)self->axes * sizeof *shape);
    if (order == CHANNELS_LAST) {
        memmove(shape + 1, shape + 2, (size_t)self->axes * sizeof *shape);
        shape[rank - 1] = second;
    }
    shape[rank - 1] += order == WITH_GAPS;
    cairn_tensor made = normal(dtype, rank, shape);
    for (int axis = rank - 1; order == CHANNELS_LAST && axis > 1; axis--)
        made = transposed(made, axis, axis - 1);
    return order == WITH_GAPS ? sliced(made, rank - 1, 1, shape[rank - 1] - 1) : made;
}

static cairn_tensor side_of(const problem *self, cairn_dtype dtype, bool is_wide, layout order) {
    return tensor_for(self, dtype, self->batch,
                      self->how.groups * (is_wide ? self->wide_channels : self->narrow_channels),
                      is_wide ? self->wide : self->narrow, order);
}

static cairn_tensor weight_of(const problem *self, cairn_dtype dtype, layout order) {
    return tensor_for(self, dtype, self->how.groups * self->narrow_channels, self->wide_channels,
                      self->taps, order);
}

/* The wide pixel under a tap of a narrow pixel's window, or -1 in the padding. */
static int64_t pixel_under(const problem *self, int64_t pixel, int64_t tap) {
    int64_t place = 0;
    for (int64_t own = self->axes - 1, axis = 2, stride = 1; own >= 0; own--, axis--) {
        int64_t at = pixel % self->narrow[axis] * self->how.stride[own] - self->how.padding[own] +
                     tap % self->taps[axis] * self->how.dilation[own];
        if (at < 0 || at >= self->wide[axis])
            return -1;
        place += at * stride;
        stride *= self->wide[axis];
        pixel /= self->narrow[axis];
        tap /= self->taps[axis];
    }
    return place;
}

/* Each of the three, from the other two. */
static sums products_of(const problem *self, const cairn_tensor *wide, const cairn_tensor *narrow,
                        const cairn_tensor *weight) {
    const sums given = {values_of(wide), values_of(narrow), values_of(weight)};
    sums out = {zeros(cairn_view_count(wide)), zeros(cairn_view_count(narrow)),
                zeros(cairn_view_count(weight))};
    const int64_t wide_pixels = cairn_shape_count(3, self->wide);
    const int64_t pixels = cairn_shape_count(3, self->narrow);
    const int64_t taps = cairn_shape_count(3, self->taps);
    for (int64_t i = 0; i < pixels * taps; i++) {
        int64_t under = pixel_under(self, i / taps, i % taps);
        for (int64_t plane = 0; under >= 0 && plane < self->batch * narrow->shape[1]; plane++) {
            int64_t y = plane * pixels + i / taps;
            int64_t x = plane / self->narrow_channels * self->wide_channels * wide_pixels + under;
            int64_t w = plane % narrow->shape[1] * self->wide_channels * taps + i % taps;
            for (int64_t c = 0; c < self->wide_channels; c++, x += wide_pixels, w += taps) {
                out.narrow[y] += given.wide[x] * given.weight[w];
                out.wide[x] += given.narrow[y] * given.weight[w];
                out.weight[w] += given.wide[x] * given.narrow[y];
            }
        }
    }
    return out;
}

static void check_in_layouts(const problem *self, cairn_dtype dtype, double tolerance, layout first,
                             layout last) {
    const bool is_transposed = self->how.transposed;
    cairn_tensor tensors[2][3]; /* the input, the output's gradient and the weight; then results */
    for (int i = 0; i < 2; i++) {
        tensors[i][0] = side_of(self, dtype, !is_transposed, (layout)pick(first, last));
        tensors[i][1] = side_of(self, dtype, is_transposed, (layout)pick(first, last));
        tensors[i][2] = weight_of(self, dtype, (layout)pick(first, last));
    }
    const cairn_tensor *given = tensors[0];
    const cairn_tensor *results = tensors[1];
    const int64_t channels = given[1].shape[1];
    cairn_tensor bias = normal(dtype, SHAPE(channels));
    cairn_tensor grad_bias = empty(dtype, SHAPE(channels));
    bool has_bias = pick(0, 1);
    OK(cairn_convolution_forward(stream, &results[1], &given[0], &given[2], has_bias ? &bias : NULL,
                                 &self->how));
    OK(cairn_convolution_backward(stream, &results[0], &results[2], &grad_bias, &given[1],
                                  &given[0], &given[2], &self->how));
    sums expected = products_of(self, &given[is_transposed], &given[!is_transposed], &given[2]);
    double *out = is_transposed ? expected.wide : expected.narrow;
    const double *biases = values_of(&bias);
    const double *grads = values_of(&given[1]);
    double *totals = zeros(channels);
    const int64_t pixels = cairn_shape_count(self->axes, given[1].shape + 2);
    for (int64_t i = 0; i < cairn_view_count(&given[1]); i++) {
        out[i] += has_bias ? biases[i / pixels % channels] : 0;
        totals[i / pixels % channels] += grads[i];
    }
    CLOSE(&results[1], out, tolerance);
    CLOSE(&results[0], is_transposed ? expected.narrow : expected.wide, tolerance);
    CLOSE(&results[2], expected.weight, tolerance);
    CLOSE(&grad_bias, totals, tolerance);
    free_arrays();
    free_tensors();
}

static void check_problem(const problem *self, cairn_dtype dtype, double tolerance) {
    check_in_layouts(self, dtype, tolerance, PLANES, WITH_GAPS);
}

TEST(random_problems_match_a_plain_sum) {
    static const cairn_dtype dtypes[] = {CAIRN_FLOAT32, CAIRN_BFLOAT16, CAIRN_FLOAT32,
                                         CAIRN_FLOAT16};
    static const double tolerances[] = {1e-4, 4e-3, 1e-4, 6e-4};
    for (int i = 0; i < quick_or_soak(240, 5000); i++) {
        problem self = random_problem();
        check_problem(&self, dtypes[i % 4], tolerances[i % 4]);
    }
}

TEST(problems_that_threads_share_match_a_plain_sum) {
    problem problems[] = {square_problem(3, 5, 20, 45, 41), square_problem(1, 50, 270, 5, 6),
                          square_problem(3, 1, 1, 50, 45), square_problem(3, 20, 36, 30, 31)};
    problems[2].how.groups = 35;
    problems[3].taps[1] = problems[3].taps[2] = 1;
    problems[3].how.padding[0] = problems[3].how.padding[1] = 0;
    for (int i = 0; i < CAIRN_LENGTH(problems); i++)
        check_problem(&problems[i], CAIRN_FLOAT32, 5e-4);
    for (int i = 0; i < 6; i++) { /* with channels last, these are mostly read in place */
        problem depthwise = square_problem(1, 1, 1, 40, 41 + i % 2);
        depthwise.how.groups = 16 + i;
        depthwise.how.stride[0] = depthwise.how.stride[1] = 1 + i % 3 / 2;
        size_narrow(&depthwise);
        check_in_layouts(&depthwise, CAIRN_FLOAT32, 5e-4, CHANNELS_LAST, CHANNELS_LAST);
    }
    problems[1] = square_problem(2, 18, 128, 8, 7);
    check_problem(&problems[1], CAIRN_BFLOAT16, 4e-3);
    check_problem(&problems[3], CAIRN_BFLOAT16, 4e-3);
}

static cairn_tensor convolved(const problem *self, const cairn_tensor *input,
                              const cairn_tensor *weight, layout order) {
    cairn_tensor out = side_of(self, input->dtype, false, order);
    OK(cairn_convolution_forward(stream, &out, input, weight, NULL, &self->how));
    return out;
}

TEST(the_layout_of_the_images_changes_no_bit) {
    for (int i = 0; i < 40; i++) {
        problem self = i < 2 ? square_problem(1, 50, 20, 14, 9) : random_problem();
        cairn_dtype dtype = i % 2 ? CAIRN_BFLOAT16 : CAIRN_FLOAT32;
        self.how.transposed = false;
        self.how.allows_winograd = true;
        cairn_tensor weight = weight_of(&self, dtype, PLANES);
        cairn_tensor inputs[2];
        cairn_tensor outs[2];
        cairn_tensor grads[2];
        for (int k = 0; k < 2; k++) {
            inputs[k] = side_of(&self, dtype, true, (layout)k);
            OK(cairn_copy(stream, &inputs[k], &inputs[0]));
            outs[k] = convolved(&self, &inputs[k], &weight, (layout)k);
            grads[k] = weight_of(&self, dtype, (layout)k);
            OK(cairn_convolution_backward(stream, NULL, &grads[k], NULL, &outs[k], &inputs[k],
                                          &weight, &self.how));
        }
        CLOSE(&outs[1], values_of(&outs[0]), 0);
        CLOSE(&grads[1], values_of(&grads[0]), 0);
        free_tensors();
    }
}

TEST(winograds_method_is_close_and_keeps_infinities_where_they_belong) {
    problem problems[] = {square_problem(1, 70, 83, 11, 13), square_problem(3, 32, 32, 8, 7),
                          square_problem(1, 16, 24, 7, 230)};
    for (int i = 0; i < 2 * CAIRN_LENGTH(problems); i++) {
        problem self = problems[i / 2];
        cairn_tensor input = side_of(&self, CAIRN_FLOAT32, true, (layout)(i % 2));
        cairn_tensor weight = weight_of(&self, CAIRN_FLOAT32, (layout)(i % 2));
        cairn_tensor one = sliced(sliced(sliced(input, 1, 3, 1), 2, 2, 1), 3, 5, 1);
        if (i % 2)
            OK(cairn_fill(stream, &one, cairn_real_value(INFINITY)));
        cairn_tensor direct = convolved(&self, &input, &weight, PLANES);
        self.how.allows_winograd = true;
        cairn_tensor quick = convolved(&self, &input, &weight, CHANNELS_LAST);
        const double *expected = values_of(&direct);
        const double *actual = values_of(&quick);
        double errors = 0;
        double squares = 0;
        for (int64_t k = 0; k < cairn_view_count(&direct); k++) {
            assert_true(isfinite(expected[k]) || actual[k] == expected[k]);
            errors += isfinite(expected[k]) ? pow(actual[k] - expected[k], 2) : 0;
            squares += isfinite(expected[k]) ? pow(expected[k], 2) : 0;
        }
        assert_true(errors > 0 && sqrt(errors / squares) < 2e-6);
        free_tensors();
    }
}

TEST(a_sum_of_nothing_is_zero) {
    const cairn_convolution how = {{1}, {1}, {1}, .groups = 1};
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, 2, 2));
    cairn_tensor input = empty(CAIRN_FLOAT32, SHAPE(1, 0, 2));
    cairn_tensor weight = empty(CAIRN_FLOAT32, SHAPE(2, 0, 3));
    cairn_tensor bias = holding((double[]){5, 7}, CAIRN_FLOAT32, SHAPE(2));
    OK(cairn_convolution_forward(stream, &out, &input, &weight, &bias, &how));
    CLOSE(&out, ((double[]){5, 5, 7, 7}), 0);
    cairn_tensor none = empty(CAIRN_FLOAT32, SHAPE(0, 2, 2));
    cairn_tensor grad = normal(CAIRN_FLOAT32, SHAPE(2, 2, 3));
    weight = normal(CAIRN_FLOAT32, SHAPE(2, 2, 3));
    OK(cairn_convolution_backward(stream, NULL, &grad, &bias, &none, &none, &weight, &how));
    CLOSE(&grad, zeros(12), 0);
    CLOSE(&bias, zeros(2), 0);
}

TEST(bad_arguments_are_refused) {
    const cairn_convolution how = {{1}, {1}, {1}, .groups = 1};
    cairn_tensor input = normal(CAIRN_FLOAT32, SHAPE(1, 2, 8));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, 2, 8));
    cairn_tensor weight = normal(CAIRN_FLOAT32, SHAPE(2, 2, 3));
    cairn_tensor shorter = sliced(out, 2, 0, 7);
    cairn_tensor doubles = empty(CAIRN_FLOAT64, SHAPE(1, 2, 8));
#define FORWARD(to, from, bias, description)                                                       \
    cairn_convolution_forward(stream, to, from, &weight, bias, description)
    REFUSED(FORWARD(&out, &input, NULL, NULL), "NULL");
    REFUSED(FORWARD(&shorter, &input, NULL, &how), "8 inputs do not give 7 outputs");
    REFUSED(FORWARD(&input, &input, NULL, &how), "overlaps");
    REFUSED(FORWARD(&out, &input, &weight, &how), "shape");
    REFUSED(FORWARD(&doubles, &input, NULL, &how), "one dtype");
    FAILS(FORWARD(&doubles, &doubles, NULL, &how), CAIRN_UNSUPPORTED, "float64");
    REFUSED(FORWARD(&out, &input, NULL, (&(cairn_convolution){{0}, {1}, {1}, .groups = 1})),
            "stride 0");
    REFUSED(FORWARD(&out, &input, NULL, (&(cairn_convolution){{1}, {1}, {1}, .groups = 2})),
            "in 2 groups");
    REFUSED(cairn_convolution_backward(stream, NULL, &weight, NULL, &out, &input, &weight, &how),
            "overlaps");
}

MAIN(CASE(random_problems_match_a_plain_sum), CASE(problems_that_threads_share_match_a_plain_sum),
     CASE(the_layout_of_the_images_changes_no_bit),
     CASE(winograds_method_is_close_and_keeps_infinities_where_they_belong),
     CASE(a_sum_of_nothing_is_zero), CASE(bad_arguments_are_refused))
