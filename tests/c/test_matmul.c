#include "support.h"

enum layout { ROW_MAJOR, COLUMN_MAJOR, GAPPED, LAYOUTS };

/* ThreadSanitizer is slow, and a few layouts of each size share the work in every way. */
#ifdef __SANITIZE_THREAD__
enum { LAYOUT_STEP = 4 };
#else
enum { LAYOUT_STEP = 1 };
#endif

static cairn_tensor matrices(cairn_dtype dtype, int64_t batch, int64_t rows, int64_t columns,
                             int layout) {
    if (layout == COLUMN_MAJOR)
        return transposed(normal(dtype, SHAPE(batch, columns, rows)), 1, 2);
    if (layout == ROW_MAJOR)
        return normal(dtype, SHAPE(batch, rows, columns));
    cairn_tensor wide = normal(dtype, SHAPE(batch, rows, 2 * columns));
    wide.shape[2] = columns;
    wide.strides[2] = 2;
    return wide;
}

UNSANITIZED static void add_scaled(double *sums, const double *row, double scale, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        sums[i] += scale * row[i];
}

static void check_matmul(cairn_dtype dtype, cairn_dtype result, const int64_t size[4],
                         int layouts) {
    int64_t batch = size[0];
    int64_t rows = size[1];
    int64_t k_size = size[2];
    int64_t columns = size[3];
    cairn_tensor a = matrices(dtype, batch, rows, k_size, layouts % LAYOUTS);
    cairn_tensor b = matrices(dtype, 1, k_size, columns, layouts / LAYOUTS);
    cairn_tensor out =
        matrices(result, batch, rows, columns, (layouts + layouts / LAYOUTS) % LAYOUTS);
    cairn_tensor bias = normal(result, SHAPE(columns));
    const double *as = values_of(&a);
    const double *bs = values_of(&b);
    const double *biases = values_of(&bias);
    double *wanted = zeros(batch * rows * columns);
    for (int64_t row = 0; row < batch * rows; row++) {
        for (int64_t j = 0; j < columns; j++)
            wanted[row * columns + j] = -2 * biases[j];
        for (int64_t k = 0; k < k_size; k++)
            add_scaled(&wanted[row * columns], &bs[k * columns], 0.125 * as[row * k_size + k],
                       columns);
    }
    OK(cairn_matmul(stream, &out, &a, &b, &bias, 0.125, -2));
    CLOSE(&out, wanted, result == CAIRN_FLOAT32 ? 3e-5 : ldexp(1, -cairn_dtype_precision(dtype)));
}

TEST(every_path_matches_a_plain_loop) {
    static const int64_t sizes[][4] = {
        {1, 1, 1, 1},       {1, 0, 5, 3},       {2, 3, 0, 37},      {1, 1, 300, 1700},
        {1, 2, 131, 77},    {1, 3, 4200, 50},   {1, 4, 65, 9001},   {1, 7, 520, 333},
        {3, 8, 33, 17},     {1, 13, 200, 49},   {1, 31, 400, 70},   {1, 301, 97, 2},
        {5, 50, 16, 50},    {1, 70, 801, 131},  {1, 2101, 390, 17}, {1, 40, 20, 1100},
        {1, 16, 1300, 210}, {1, 27, 130, 2200}, {1, 24, 1024, 64},  {1, 11, 140, 90}};
    for (int i = 0; i < CAIRN_LENGTH(sizes); i++) {
        for (int layouts = i % LAYOUT_STEP; layouts < LAYOUTS * LAYOUTS; layouts += LAYOUT_STEP) {
            cairn_dtype narrow = (i + layouts) % 2 ? CAIRN_FLOAT16 : CAIRN_BFLOAT16;
            check_matmul(CAIRN_FLOAT32, CAIRN_FLOAT32, sizes[i], layouts);
            check_matmul(narrow, narrow, sizes[i], layouts);
            if ((i + layouts) % 3 == 0)
                check_matmul(narrow, CAIRN_FLOAT32, sizes[i], layouts);
        }
    }
}

/* Narrow tiles run on one thread and the whole on all, so threads change no bit either. */
TEST(splitting_the_columns_changes_no_bit) {
    const int64_t rows[] = {1, 4, 20, 100};
    for (int i = 0; i < 2 * CAIRN_LENGTH(rows); i++) {
        cairn_tensor a = matrices(CAIRN_FLOAT32, 1, rows[i / 2], 500, ROW_MAJOR);
        cairn_tensor b = matrices(CAIRN_FLOAT32, 1, 500, 1100, i % 2);
        cairn_tensor whole = empty(CAIRN_FLOAT32, SHAPE(1, rows[i / 2], 1100));
        cairn_tensor tiled = empty(CAIRN_FLOAT32, SHAPE(1, rows[i / 2], 1100));
        OK(cairn_matmul(stream, &whole, &a, &b, NULL, 1, 0));
        for (int left = 0; left < 1100; left += 11) {
            cairn_tensor part = sliced(b, 2, left, 11);
            cairn_tensor out = sliced(tiled, 2, left, 11);
            OK(cairn_matmul(stream, &out, &a, &part, NULL, 1, 0));
        }
        CLOSE(&tiled, values_of(&whole), 0);
    }
}

TEST(level_two_ignores_layout_and_row_count) {
    cairn_tensor a = normal(CAIRN_FLOAT32, SHAPE(50, 900));
    cairn_tensor b = normal(CAIRN_FLOAT32, SHAPE(900, 70));
    expect_fixed_order(a, b, transposed(empty(CAIRN_FLOAT32, SHAPE(70, 900)), 0, 1));
}

/* Few rows and [N,K] weights transpose the matmul; [K,N] ones do not. */
TEST(transposing_a_matmul_changes_no_bit) {
    static const int64_t sizes[][3] = {{32, 4500, 300}, {150, 800, 2300}};
    for (int i = 0; i < CAIRN_LENGTH(sizes); i++) {
        const int64_t *size = sizes[i];
        cairn_tensor a = matrices(CAIRN_FLOAT32, 1, size[0], size[1], ROW_MAJOR);
        cairn_tensor bias = normal(CAIRN_FLOAT32, SHAPE(size[0], size[2]));
        cairn_tensor b[2];
        cairn_tensor out[2];
        for (int layout = 0; layout < 2; layout++) {
            b[layout] = matrices(CAIRN_FLOAT32, 1, size[1], size[2], layout);
            out[layout] = empty(CAIRN_FLOAT32, SHAPE(1, size[0], size[2]));
            OK(cairn_copy(stream, &b[layout], &b[0]));
            OK(cairn_matmul(stream, &out[layout], &a, &b[layout], &bias, 0.3, 0.7));
        }
        CLOSE(&out[1], values_of(&out[0]), 0);
    }
}

TEST(the_output_may_be_the_bias_and_a_factor) {
    cairn_tensor x = holding((const double[]){1, 2, 3, 4}, CAIRN_FLOAT32, SHAPE(2, 2));
    OK(cairn_matmul(stream, &x, &x, &x, &x, 1, 1));
    CLOSE(&x, ((const double[]){8, 12, 18, 26}), 0);
}

TEST(int8_factors_need_an_int32_output_and_no_scale) {
    cairn_tensor x = holding((const double[]){1, 2, 3, -128}, CAIRN_INT8, SHAPE(2, 2));
    cairn_tensor out = empty(CAIRN_INT32, SHAPE(2, 2));
    cairn_tensor floats = empty(CAIRN_FLOAT32, SHAPE(2, 2));
    REFUSED(cairn_matmul(stream, &floats, &x, &x, NULL, 1, 0), "should be int32");
    REFUSED(cairn_matmul(stream, &out, &x, &x, NULL, 0.5, 0), "an alpha of 1");
    REFUSED(cairn_matmul(stream, &out, &x, &x, &out, 1, 2), "a beta of 0 or 1");
    OK(cairn_set_deterministic_level(3));
    OK(cairn_matmul(stream, &out, &x, &x, NULL, 1, 0));
    OK(cairn_matmul(stream, &out, &x, &x, &out, 1, 1));
    CLOSE(&out, ((const double[]){14, -508, -762, 32780}), 0);
}

MAIN(CASE(every_path_matches_a_plain_loop), CASE(splitting_the_columns_changes_no_bit),
     CASE(level_two_ignores_layout_and_row_count), CASE(transposing_a_matmul_changes_no_bit),
     CASE(the_output_may_be_the_bias_and_a_factor),
     CASE(int8_factors_need_an_int32_output_and_no_scale))
