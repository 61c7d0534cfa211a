/* Runs every dense row of the table of microkernels against plain loops. This is built twice: for
 * the rows that the CPU can run, and with CAIRN_EMULATED_DOTS for those that need a feature. */
#include "cpu/simd/isa.h"
#include "support.h"

enum layout { ROW_MAJOR, COLUMN_MAJOR, GAPPED, LAYOUTS };

/* Rows, K and columns. They reach each path, each shape of tile, and each kind of ragged edge. */
static const int64_t sizes[][3] = {{1, 1, 1},      {3, 0, 37},     {0, 5, 3},      {1, 301, 70},
                                   {2, 4231, 19},  {3, 130, 1601}, {5, 67, 33},    {7, 128, 48},
                                   {10, 259, 17},  {14, 96, 130},  {26, 802, 200}, {33, 3, 65},
                                   {37, 1603, 50}, {130, 61, 2},   {24, 4096, 9},  {40, 192, 600}};

static unsigned own_features;

static int restore_features(void **state) {
    int result = end_test(state);
    cairn_cpu_features = own_features;
    return result;
}

/* For each row with these factors, makes the table choose it, and calls `check`. */
static void with_each_row(cairn_factors factors, void (*check)(void)) {
    bool any = false;
    own_features = cairn_cpu_features;
    for (const cairn_microkernel *const *row = cairn_cpu_isa->microkernels; *row; row++) {
#ifdef CAIRN_EMULATED_DOTS
        bool runs = (*row)->needs != 0;
#else
        bool runs = ((*row)->needs & ~own_features) == 0;
#endif
        if ((*row)->factors != factors || !runs)
            continue;
        any = true;
        print_message("%s\n", (*row)->name);
        cairn_cpu_features = (*row)->needs;
        assert_ptr_equal(cairn_microkernel_for(factors), *row);
        check();
        OK(cairn_stream_synchronize(stream));
    }
    if (!any)
        skip();
}

/* Whole numbers of a size that every dtype holds, so that sums are exact. */
static cairn_tensor matrix(cairn_dtype dtype, int64_t rows, int64_t columns, int layout) {
    cairn_tensor whole = layout == COLUMN_MAJOR
                             ? transposed(empty(dtype, SHAPE(columns, rows)), 0, 1)
                             : empty(dtype, SHAPE(rows, layout == GAPPED ? 2 * columns : columns));
    cairn_tensor numbers = empty(CAIRN_INT64, 2, whole.shape);
    int64_t limit = cairn_dtype_is_float(dtype) ? 32 : 128;
    OK(cairn_integers(stream, generator, &numbers, -limit, limit - 1));
    OK(cairn_copy(stream, &whole, &numbers));
    whole.shape[1] = columns;
    whole.strides[1] *= layout == GAPPED ? 2 : 1;
    return whole;
}

static void check_product(cairn_dtype dtype, const int64_t size[3], int layouts) {
    cairn_dtype result = dtype == CAIRN_INT8 ? CAIRN_INT32 : CAIRN_FLOAT32;
    cairn_tensor a = matrix(dtype, size[0], size[1], layouts % LAYOUTS);
    cairn_tensor b = matrix(dtype, size[1], size[2], layouts / LAYOUTS);
    cairn_tensor out = matrix(result, size[0], size[2], (int)(layouts * size[0] % 4 % LAYOUTS));
    cairn_tensor bias = matrix(result, 1, size[2], ROW_MAJOR);
    const double *as = values_of(&a);
    const double *bs = values_of(&b);
    const double *biases = values_of(&bias);
    const double beta = (double)((layouts + size[1]) % 2);
    double *wanted = zeros(size[0] * size[2]);
    for (int64_t i = 0; i < size[0]; i++) {
        for (int64_t j = 0; j < size[2]; j++)
            wanted[i * size[2] + j] = beta * biases[j];
        for (int64_t k = 0; k < size[1]; k++)
            for (int64_t j = 0; j < size[2]; j++)
                wanted[i * size[2] + j] += as[i * size[1] + k] * bs[k * size[2] + j];
    }
    OK(cairn_matmul(stream, &out, &a, &b, &bias, 1, beta));
    CLOSE(&out, wanted, 0);
    free_tensors();
}

static void check_products(cairn_dtype dtype) {
    for (int i = 0; i < CAIRN_LENGTH(sizes); i++)
        for (int layouts = 0; layouts < LAYOUTS * LAYOUTS; layouts++)
            check_product(dtype, sizes[i], layouts);
}

static void check_int8(void) {
    check_products(CAIRN_INT8);
}

static void check_bfloat16(void) {
    check_products(CAIRN_BFLOAT16);
}

TEST(int8_rows_match_a_plain_loop) {
    with_each_row(CAIRN_FACTORS_INT8, check_int8);
}

TEST(bfloat16_rows_match_a_plain_loop) {
    with_each_row(CAIRN_FACTORS_BFLOAT16, check_bfloat16);
}

/* This is how a CPU with no bf16 instructions multiplies. */
TEST(the_float_row_widens_bfloat16) {
    with_each_row(CAIRN_FACTORS_FLOAT, check_bfloat16);
}

static void check_extremes(void) {
    static const int cases[][3] = {{-128, -128, 999},
                                   {127, -128, 999},
                                   {-128, 127, 999},
                                   {127, 127, 999},
                                   {-128, -128, 131073}};
    for (int i = 0; i < 2 * CAIRN_LENGTH(cases); i++) {
        const int *own = cases[i / 2];
        cairn_tensor a = empty(CAIRN_INT8, SHAPE(2, own[2]));
        cairn_tensor b = i % 2 ? empty(CAIRN_INT8, SHAPE(own[2], 2))
                               : transposed(empty(CAIRN_INT8, SHAPE(2, own[2])), 0, 1);
        cairn_tensor out = empty(CAIRN_INT32, SHAPE(2, 2));
        OK(cairn_fill(stream, &a, cairn_integer_value(own[0])));
        OK(cairn_fill(stream, &b, cairn_integer_value(own[1])));
        OK(cairn_matmul(stream, &out, &a, &b, NULL, 1, 0));
        double sum = (int32_t)((int64_t)own[0] * own[1] * own[2]);
        CLOSE(&out, ((const double[]){sum, sum, sum, sum}), 0);
    }
}

TEST(int8_sums_never_saturate) {
    with_each_row(CAIRN_FACTORS_INT8, check_extremes);
}

/* The many rows are computed transposed, from weights that are read in place. */
static void check_fixed_order(void) {
    cairn_tensor a = normal(CAIRN_BFLOAT16, SHAPE(30, 1601));
    cairn_tensor b = transposed(normal(CAIRN_BFLOAT16, SHAPE(70, 1601)), 0, 1);
    expect_fixed_order(a, b, empty(CAIRN_BFLOAT16, SHAPE(1601, 70)));
}

TEST(bfloat16_dots_keep_the_fixed_order) {
    with_each_row(CAIRN_FACTORS_BFLOAT16, check_fixed_order);
}

/* An odd K leaves half a word, and what follows it in memory must not be multiplied, even by 0. */
static void check_odd_depth(void) {
    for (int i = 0; i < 4; i++) {
        int64_t rows = i / 2 ? 30 : 2;
        cairn_tensor factors[] = {empty(CAIRN_BFLOAT16, SHAPE(rows, 130)),
                                  i % 2 ? empty(CAIRN_BFLOAT16, SHAPE(130, 80))
                                        : transposed(empty(CAIRN_BFLOAT16, SHAPE(80, 130)), 0, 1)};
        for (int side = 0; side < 2; side++) {
            OK(cairn_fill(stream, &factors[side], cairn_real_value(NAN)));
            factors[side] = sliced(factors[side], 1 - side, 0, 129);
            OK(cairn_fill(stream, &factors[side], cairn_real_value(1)));
        }
        cairn_tensor out = empty(CAIRN_BFLOAT16, SHAPE(rows, 80));
        double *wanted = zeros(rows * 80);
        for (int64_t j = 0; j < rows * 80; j++)
            wanted[j] = 129;
        OK(cairn_matmul(stream, &out, &factors[0], &factors[1], NULL, 1, 0));
        CLOSE(&out, wanted, 0);
    }
}

TEST(bfloat16_dots_stop_at_an_odd_k) {
    with_each_row(CAIRN_FACTORS_BFLOAT16, check_odd_depth);
}

#define ROWS(name) cmocka_unit_test_setup_teardown(name, start_test, restore_features)

MAIN(ROWS(int8_rows_match_a_plain_loop), ROWS(bfloat16_rows_match_a_plain_loop),
     ROWS(the_float_row_widens_bfloat16), ROWS(int8_sums_never_saturate),
     ROWS(bfloat16_dots_keep_the_fixed_order), ROWS(bfloat16_dots_stop_at_an_odd_k))
