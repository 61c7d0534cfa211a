/* Quantised weights, against plain loops over the values that their codes stand for. */
#include <stdlib.h>

#include "cpu/simd/microkernels.h"
#include "support.h"

static const cairn_weight_format formats[] = {
    {4, 32, 0, CAIRN_BFLOAT16, false, false},  {8, 32, 0, CAIRN_FLOAT16, false, false},
    {5, 32, 0, CAIRN_FLOAT16, false, false},   {6, 64, 0, CAIRN_BFLOAT16, false, false},
    {4, 256, 32, CAIRN_FLOAT16, true, false},  {5, 256, 32, CAIRN_FLOAT16, true, false},
    {6, 256, 16, CAIRN_FLOAT16, false, false}, {4, 128, 0, CAIRN_FLOAT32, true, false},
    {6, 32, 0, CAIRN_BFLOAT16, true, false},   {8, 4096, 0, CAIRN_FLOAT32, true, false}};

static const cairn_weight_format two_levels = {4, 4096, 32, CAIRN_BFLOAT16, true, false};

typedef struct weight {
    cairn_quantized packed;
    double *values;
} weight;

static int64_t between(int64_t least, int64_t most) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return least + (int64_t)(state >> 33) % (most - least + 1);
}

/* A third of them are at each end of the range, where integer sums would overflow. */
static double *integers(int64_t count, int64_t least, int64_t most, double unit) {
    double *values = zeros(count);
    for (int64_t i = 0; i < count; i++)
        values[i] =
            unit * (double)cairn_clamp(between(2 * least - most, 2 * most - least), least, most);
    return values;
}

static cairn_quantized unfilled(cairn_weight_format format, int64_t rows, int64_t columns) {
    int64_t shape[2];
    OK(cairn_packed_shape(&format, rows, columns, shape));
    return (cairn_quantized){empty(CAIRN_UINT8, 2, shape), format, rows, columns};
}

static weight random_weight(cairn_weight_format format, int64_t rows, int64_t columns) {
    const int64_t groups = cairn_ceil_div(columns, format.group);
    const int64_t subgroups = format.subgroup ? cairn_ceil_div(columns, format.subgroup) : 0;
    const double *codes = integers(rows * columns, 0, (1 << format.bits) - 1, 1);
    const double *lists[] = {
        integers(rows * groups, -9, 9, 0x1p-12), integers(rows * groups, -9, 9, 0x1p-8),
        integers(rows * subgroups, -128, 127, 1), integers(rows * subgroups, -128, 127, 1)};
    const cairn_tensor tensors[] = {holding(codes, CAIRN_UINT8, SHAPE(rows, columns)),
                                    holding(lists[0], format.scale_dtype, SHAPE(rows, groups)),
                                    holding(lists[1], format.scale_dtype, SHAPE(rows, groups)),
                                    holding(lists[2], CAIRN_INT8, SHAPE(rows, subgroups)),
                                    holding(lists[3], CAIRN_INT8, SHAPE(rows, subgroups))};
    weight made = {unfilled(format, rows, columns), zeros(rows * columns)};
    OK(cairn_pack_codes(
        stream, &made.packed,
        &(cairn_weight_codes){&tensors[0], &tensors[1], format.has_offsets ? &tensors[2] : NULL,
                              subgroups ? &tensors[3] : NULL,
                              subgroups && format.has_offsets ? &tensors[4] : NULL}));
    for (int64_t i = 0; i < rows * columns; i++) {
        int64_t group = i / columns * groups + i % columns / format.group;
        int64_t subgroup = subgroups ? i / columns * subgroups + i % columns / format.subgroup : 0;
        double scale = lists[0][group] * (subgroups ? lists[2][subgroup] : 1);
        double offset = lists[1][group] * (subgroups ? lists[3][subgroup] : 1);
        made.values[i] = format.has_offsets ? scale * codes[i] + offset
                                            : scale * (codes[i] - (1 << (format.bits - 1)));
    }
    return made;
}

/* Each 32 of a row are integers times a power of two, and one is 127 times it, so int8 holds all.
 */
static double *exact_inputs(int64_t rows, int64_t columns) {
    double *values = integers(rows * columns, -127, 127, 1);
    for (int64_t i = 0; i < rows * columns; i++) {
        int64_t column = i % columns;
        values[i] =
            ldexp(column % 32 ? values[i] : 127, -7 - (int)((i / columns + column / 32) % 3));
    }
    return values;
}

static double *product(const double *x, int64_t rows, const weight *w, const double *bias) {
    const int64_t n = w->packed.rows;
    const int64_t k = w->packed.columns;
    double *out = zeros(rows * n);
    for (int64_t i = 0; i < rows * n; i++) {
        out[i] = bias ? bias[i % n] : 0;
        for (int64_t j = 0; j < k; j++)
            out[i] += x[i / n * k + j] * w->values[i % n * k + j];
    }
    return out;
}

TEST(packing_keeps_each_value) {
    for (int i = 0; i < CAIRN_LENGTH(formats); i++) {
        weight w = random_weight(formats[i], 37, 555);
        cairn_tensor out = transposed(empty(CAIRN_FLOAT32, SHAPE(555, 37)), 0, 1);
        OK(cairn_dequantize(stream, &out, &w.packed, NULL));
        CLOSE(&out, w.values, 0);
        cairn_tensor indices =
            holding((double[]){36, 0, 17}, i % 2 ? CAIRN_INT32 : CAIRN_INT64, SHAPE(3));
        cairn_tensor picked = empty(CAIRN_FLOAT32, SHAPE(3, 555));
        OK(cairn_dequantize(stream, &picked, &w.packed, &indices));
        for (int64_t k = 0; k < 3; k++) {
            cairn_tensor row = sliced(picked, 0, k, 1);
            CLOSE(&row, w.values + (int64_t)values_of(&indices)[k] * 555, 0);
        }
        free_tensors();
    }
}

/* Runs with every instruction that the CPU has or that is emulated, and then with none. */
static void check_product(cairn_weight_format format, int64_t m, int64_t n, int64_t k) {
    weight w = random_weight(format, n, k);
    const double *inputs = exact_inputs(m, k);
    cairn_tensor x = holding(inputs, m % 2 ? CAIRN_FLOAT32 : CAIRN_BFLOAT16, SHAPE(m, k));
    cairn_tensor bias = normal(CAIRN_FLOAT32, SHAPE(n));
    const double *expected = product(inputs, m, &w, values_of(&bias));
    const unsigned features = cairn_cpu_features;
#ifdef CAIRN_EMULATED_DOTS
    cairn_cpu_features |= CAIRN_AVX_VNNI | CAIRN_AVX512_VNNI;
#endif
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(m, n));
    OK(cairn_quantized_matmul(stream, &out, &x, &w.packed, &bias, NULL));
    CLOSE(&out, expected, format.subgroup ? 1e-3 : 1e-5);
    const double *bits = values_of(&out);
    cairn_cpu_features = 0;
    cairn_tensor plain = transposed(empty(CAIRN_FLOAT32, SHAPE(n, m)), 0, 1);
    OK(cairn_quantized_matmul(stream, &plain, &x, &w.packed, &bias, NULL));
    CLOSE(&plain, bits, 0);
    cairn_cpu_features = features;
    cairn_tensor last = sliced(x, 0, m - 1, 1);
    cairn_tensor alone = empty(CAIRN_FLOAT32, SHAPE(1, n));
    OK(cairn_quantized_matmul(stream, &alone, &last, &w.packed, &bias, NULL));
    CLOSE(&alone, bits + (m - 1) * n, 0);
    free_tensors();
}

TEST(products_are_right_and_have_the_same_bits_for_any_rows_and_instructions) {
    const int64_t sizes[][3] = {{1, 1, 1},    {2, 70, 300},  {3, 33, 31},
                                {6, 17, 530}, {34, 35, 930}, {37, 130, 64}};
    for (int i = 0; i < CAIRN_LENGTH(formats); i++)
        for (int k = 0; k < CAIRN_LENGTH(sizes); k++)
            check_product(formats[i], sizes[k][0], sizes[k][1], sizes[k][2]);
    check_product(formats[0], 1, 4500, 96);
    check_product(formats[1], 5, 2100, 40);
    check_product(formats[0], 601, 40, 70);
}

TEST(activations_keep_small_values_beside_an_outlier_and_pass_on_nan) {
    weight w = random_weight(formats[0], 20, 96);
    double *inputs = exact_inputs(4, 96);
    for (int i = 0; i < 32; i++)
        inputs[i] *= 1024;
    const double *expected = product(inputs, 1, &w, NULL);
    inputs[96 + 40] = NAN;
    inputs[2 * 96 + 95] = -INFINITY;
    memset(inputs + (ptrdiff_t)3 * 96, 0, 96 * sizeof *inputs);
    cairn_tensor x = holding(inputs, CAIRN_FLOAT32, SHAPE(4, 96));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(4, 20));
    OK(cairn_quantized_matmul(stream, &out, &x, &w.packed, NULL, NULL));
    const double *got = values_of(&out);
    for (int i = 0; i < 20; i++) {
        assert_true(fabs(got[i] - expected[i]) < 1e-4);
        assert_true(isnan(got[20 + i]) && isnan(got[40 + i]) && got[60 + i] == 0);
    }
}

static double relative_error(cairn_weight_format format, const double *values, double unit) {
    enum { ROWS = 21, COLUMNS = 650, COUNT = ROWS * COLUMNS };
    double *scaled = zeros(COUNT);
    for (int i = 0; i < COUNT; i++)
        scaled[i] = values[i] * unit;
    cairn_tensor source = holding(scaled, CAIRN_FLOAT32, SHAPE(ROWS, COLUMNS));
    cairn_quantized packed = unfilled(format, ROWS, COLUMNS);
    OK(cairn_quantize(stream, &packed, &source));
    OK(cairn_dequantize(stream, &source, &packed, NULL));
    const double *got = values_of(&source);
    double sum = 0;
    for (int i = 0; i < COUNT; i++)
        sum += pow(got[i] / unit - values[i], 2);
    return sqrt(sum / COUNT);
}

TEST(an_outlier_leaves_the_other_subgroups_of_its_row_usable) {
    enum { K = 1024 };
    cairn_tensor source = normal(CAIRN_FLOAT32, SHAPE(2, K));
    double *values = values_of(&source);
    values[5] = 400;
    values[K + 5] = -400;
    source = holding(values, CAIRN_FLOAT32, SHAPE(2, K));
    cairn_quantized packed = unfilled(two_levels, 2, K);
    OK(cairn_quantize(stream, &packed, &source));
    OK(cairn_dequantize(stream, &source, &packed, NULL));
    const double *got = values_of(&source);
    double sum = 0;
    for (int i = 0; i < 2 * K; i++)
        sum += i % K < 32 ? 0 : pow(got[i] - values[i], 2);
    assert_true(sqrt(sum / (2 * K)) < 0.12);
    assert_true(fabs(got[5] - 400) < 4 && fabs(got[K + 5] + 400) < 4);
}

/* On normal values, scaling each 32 by their extreme leaves an error of 0.086 with 4 bits, and of
 * 0.0054 with 8. */
TEST(quantising_beats_scaling_by_the_extreme_at_any_magnitude) {
    cairn_tensor source = normal(CAIRN_FLOAT32, SHAPE(21, 650));
    const double *values = values_of(&source);
    const double units[] = {1, 0x1p-80, 0x1p+100};
    for (int i = 0; i < CAIRN_LENGTH(units); i++) {
        assert_true(relative_error(formats[0], values, units[i]) < 0.083);
        assert_true(relative_error((cairn_weight_format){8, 32, 0, CAIRN_BFLOAT16, false, false},
                                   values, units[i]) < 0.005);
        assert_true(relative_error((cairn_weight_format){4, 32, 0, CAIRN_BFLOAT16, true, false},
                                   values, units[i]) < 0.075);
        assert_true(relative_error(two_levels, values, units[i]) < 0.073);
    }
    assert_true(relative_error((cairn_weight_format){6, 4096, 32, CAIRN_BFLOAT16, false, false},
                               values, 1) < 0.021);
    assert_true(relative_error(formats[2], values, 1) < 0.042);
    assert_true(relative_error(formats[3], values, 1) < 0.024);
    assert_true(relative_error(formats[9], values, 1) < 0.008);
    double *same = zeros((int64_t)21 * 650);
    assert_true(relative_error(formats[0], same, 1) == 0);
    for (int i = 0; i < 21 * 650; i++)
        same[i] = -1.5;
    assert_true(relative_error(formats[0], same, 1) == 0);
    assert_true(relative_error(formats[7], same, 1) == 0);
    assert_true(relative_error(two_levels, same, 1) < 0.01);
}

/* Without the rotation, rounding these inputs costs over 1% of the result. */
TEST(a_rotation_keeps_the_product_and_tames_outliers) {
    enum { M = 18, N = 21, K = 650 };
    cairn_tensor source = normal(CAIRN_FLOAT32, SHAPE(N, K));
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(M, K));
    double *inputs = values_of(&x);
    for (int i = 0; i < M * K; i++)
        inputs[i] *= i % K % 32 == 7 ? 60 : 1;
    x = holding(inputs, CAIRN_FLOAT32, SHAPE(M, K));
    weight w = {unfilled((cairn_weight_format){8, 64, 0, CAIRN_BFLOAT16, false, true}, N, K),
                values_of(&source)};
    OK(cairn_quantize(stream, &w.packed, &source));
    OK(cairn_dequantize(stream, &source, &w.packed, NULL));
    CLOSE(&source, w.values, 0.03);
    w.values = values_of(&source);
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(M, N));
    OK(cairn_quantized_matmul(stream, &out, &x, &w.packed, NULL, NULL));
    const double *got = values_of(&out);
    const double *expected = product(inputs, M, &w, NULL);
    double error = 0;
    double size = 0;
    for (int i = 0; i < M * N; i++) {
        error += pow(got[i] - expected[i], 2);
        size += pow(expected[i], 2);
    }
    assert_true(sqrt(error / size) < 0.004);
}

static double *gradient(const double *grad, int64_t rows, const weight *w) {
    const int64_t n = w->packed.rows;
    const int64_t k = w->packed.columns;
    double *out = zeros(rows * k);
    for (int64_t i = 0; i < rows * n; i++)
        for (int64_t j = 0; j < k; j++)
            out[i / n * k + j] += grad[i] * w->values[i % n * k + j];
    return out;
}

TEST(the_inputs_gradient_is_right_in_one_band_and_in_several) {
    const int64_t sizes[][2] = {{37, 100}, {400, 5500}};
    for (int i = 0; i < CAIRN_LENGTH(sizes); i++) {
        weight w = random_weight(formats[0], sizes[i][0], sizes[i][1]);
        cairn_tensor grad = normal(CAIRN_FLOAT32, SHAPE(3, sizes[i][0]));
        cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(3, sizes[i][1]));
        OK(cairn_quantized_matmul_backward(stream, &out, &grad, &w.packed, NULL));
        CLOSE(&out, gradient(values_of(&grad), 3, &w), 1e-5);
    }
}

TEST(each_group_of_rows_has_its_own_weight) {
    enum { GROUPS = 4, M = 30, N = 40, K = 70 };
    const double ends[GROUPS] = {1, 1, 21, 27};
    const double *inputs = exact_inputs(M, K);
    cairn_tensor x = holding(inputs, CAIRN_FLOAT32, SHAPE(M, K));
    cairn_tensor grad = normal(CAIRN_FLOAT32, SHAPE(M, N));
    double *expected = zeros((int64_t)M * N);
    double *expected_gradient = zeros((int64_t)M * K);
    cairn_quantized stack = unfilled(formats[0], N, K);
    stack.packed = empty(CAIRN_UINT8, SHAPE(GROUPS, stack.packed.shape[0], stack.packed.shape[1]));
    for (int64_t group = 0, top = 0; group < GROUPS; top = (int64_t)ends[group++]) {
        weight w = random_weight(formats[0], N, K);
        cairn_tensor own = sliced(stack.packed, 0, group, 1);
        int64_t rows = (int64_t)ends[group] - top;
        OK(cairn_copy(stream, &own, &w.packed.packed));
        memcpy(expected + top * N, product(inputs + top * K, rows, &w, NULL), (size_t)rows * N * 8);
        memcpy(expected_gradient + top * K, gradient(values_of(&grad) + top * N, rows, &w),
               (size_t)rows * K * 8);
    }
    cairn_tensor list = holding(ends, CAIRN_INT32, SHAPE(GROUPS));
    cairn_tensor out = normal(CAIRN_FLOAT32, SHAPE(M, N));
    OK(cairn_quantized_matmul(stream, &out, &x, &stack, NULL, &list));
    CLOSE(&out, expected, 1e-5);
    OK(cairn_quantized_matmul_backward(stream, &x, &grad, &stack, &list));
    CLOSE(&x, expected_gradient, 1e-5);
    list = holding((double[]){1, 5, 4, 9}, CAIRN_INT64, SHAPE(GROUPS));
    cairn_status status = cairn_quantized_matmul(stream, &out, &x, &stack, NULL, &list);
    FAILS(status ? status : cairn_stream_synchronize(stream), CAIRN_OUT_OF_RANGE, "from 5 to 4");
}

static cairn_status awaited(cairn_status status) {
    return status ? status : cairn_stream_synchronize(stream);
}

TEST(bad_formats_shapes_and_values_are_refused) {
    int64_t shape[2];
    REFUSED(
        cairn_packed_shape(&(cairn_weight_format){3, 32, 0, CAIRN_FLOAT32, 0, false}, 1, 1, shape),
        "not 3");
    REFUSED(
        cairn_packed_shape(&(cairn_weight_format){4, 48, 0, CAIRN_FLOAT32, 0, false}, 1, 1, shape),
        "not 48");
    REFUSED(
        cairn_packed_shape(&(cairn_weight_format){4, 32, 16, CAIRN_FLOAT32, 0, false}, 1, 1, shape),
        "subgroup");
    REFUSED(cairn_packed_shape(&(cairn_weight_format){4, 32, 0, CAIRN_INT8, 0, false}, 1, 1, shape),
            "scales");
    REFUSED(cairn_packed_shape(&formats[0], -1, 1, shape), "-1 rows");
    cairn_quantized w = unfilled(formats[2], 2, 40);
    cairn_tensor codes = holding(integers(80, 0, 32, 1), CAIRN_UINT8, SHAPE(2, 40));
    cairn_tensor scales = normal(CAIRN_FLOAT16, SHAPE(2, 2));
    cairn_tensor few = sliced(scales, 1, 0, 1);
    REFUSED(cairn_pack_codes(stream, &w, &(cairn_weight_codes){.codes = &codes, .scales = &few}),
            "the scales should have shape [2, 2]");
    REFUSED(
        cairn_pack_codes(stream, &w, &(cairn_weight_codes){&codes, &scales, &scales, NULL, NULL}),
        "does not take the offsets");
    FAILS(awaited(cairn_pack_codes(stream, &w,
                                   &(cairn_weight_codes){.codes = &codes, .scales = &scales})),
          CAIRN_BAD_VALUE, "over 5 bits");
    const double bad[] = {NAN, INFINITY, 1e12};
    for (int i = 0; i < 2 * CAIRN_LENGTH(bad); i++) {
        double *values = zeros(80);
        values[i % 2 ? 77 : 0] = bad[i / 2];
        cairn_tensor source = holding(values, CAIRN_FLOAT32, SHAPE(2, 40));
        FAILS(awaited(cairn_quantize(stream, &w, &source)), CAIRN_BAD_VALUE,
              "NaN or infinite, or too large");
        cairn_quantized other = unfilled(formats[4], 2, 40);
        FAILS(awaited(cairn_quantize(stream, &other, &source)), CAIRN_BAD_VALUE,
              "NaN or infinite, or too large");
    }
    w = random_weight(formats[0], 20, 64).packed;
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1, 64));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, 20));
    cairn_tensor index = holding((double[]){20}, CAIRN_INT64, SHAPE(1));
    REFUSED(cairn_quantized_matmul(stream, &x, &x, &w, NULL, NULL), "[1, 20]");
    FAILS(awaited(cairn_dequantize(stream, &x, &w, &index)), CAIRN_OUT_OF_RANGE, "index 20");
    w.format.group = 64;
    REFUSED(cairn_quantized_matmul(stream, &out, &x, &w, NULL, NULL), "group size of 64");
}

/* Quantises, looks rows up, and replays a product with an epilogue. */
static void run_large_layer(const cairn_tensor *source, const cairn_tensor *indices,
                            const cairn_tensor *out) {
    const int64_t count = indices->shape[0];
    cairn_quantized w = unfilled((cairn_weight_format){8, 32, 0, CAIRN_FLOAT32, true, false},
                                 source->shape[0], source->shape[1]);
    cairn_tensor x = empty(CAIRN_FLOAT32, SHAPE(count, w.columns));
    cairn_graph *graph = NULL;
    cairn_stream *side = NULL;
    OK(cairn_quantize(stream, &w, source));
    OK(cairn_stream_create(&side));
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    OK(cairn_dequantize(side, &x, &w, indices));
    OK(cairn_quantized_matmul(side, out, &x, &w, NULL, NULL));
    OK(cairn_map(side, CAIRN_TANH, out, (cairn_value[]){cairn_tensor_value(out)}, 1));
    OK(cairn_graph_end(graph, side));
    OK(cairn_graph_replay(graph, stream));
    OK(cairn_stream_synchronize(stream));
    cairn_graph_destroy(graph);
    cairn_stream_destroy(side);
}

TEST(a_weight_larger_than_the_budget_gives_the_same_bits) {
    enum { N = 8203, K = 2000, PICKS = 19 };
    cairn_tensor source = normal(CAIRN_BFLOAT16, SHAPE(N, K));
    /* Panels are 40,320 bytes, so panel 52 lies across the end of the first page. */
    double *picks = integers(PICKS, 0, N - 1, 1);
    picks[0] = 52 * 16 + 3;
    cairn_tensor indices = holding(picks, CAIRN_INT64, SHAPE(PICKS));
    cairn_tensor free_run = empty(CAIRN_FLOAT32, SHAPE(PICKS, N));
    cairn_tensor tiled = empty(CAIRN_FLOAT32, SHAPE(PICKS, N));
    run_large_layer(&source, &indices, &free_run);
    const double *expected = values_of(&free_run);
    CONFIGURE({"ram", "20M"});
    run_large_layer(&source, &indices, &tiled);
    CLOSE(&tiled, expected, 0);
}

MAIN(CASE(packing_keeps_each_value),
     CASE(products_are_right_and_have_the_same_bits_for_any_rows_and_instructions),
     CASE(activations_keep_small_values_beside_an_outlier_and_pass_on_nan),
     CASE(quantising_beats_scaling_by_the_extreme_at_any_magnitude),
     CASE(an_outlier_leaves_the_other_subgroups_of_its_row_usable),
     CASE(a_rotation_keeps_the_product_and_tames_outliers),
     CASE(the_inputs_gradient_is_right_in_one_band_and_in_several),
     CASE(each_group_of_rows_has_its_own_weight), CASE(bad_formats_shapes_and_values_are_refused),
     PLACED(a_weight_larger_than_the_budget_gives_the_same_bits))
