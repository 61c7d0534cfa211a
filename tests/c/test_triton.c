/* The translator and what its code calls, where the sanitizers see them. The Python tests cover the
 * language. */
#include <stdio.h>
#include <stdlib.h>

#include "base/files.h"
#include "cpu/simd/folds.h"
#include "cpu/simd/isa.h"
#include "support.h"
#include "triton/translate.h"

enum { ROWS = 37, K_SIZE = 32, COLUMNS = 16 };

static char *text_of(const char *name) {
    char path[PATH_MAX];
    cairn_bytes file;
    snprintf(path, sizeof path, "%s/%s.ttir", SAMPLES, name);
    assert_true(cairn_read_file(path, SIZE_MAX, &file));
    char *text = memcpy(zeros((int64_t)file.size), file.data, file.size);
    free(file.data);
    return text;
}

static const cairn_triton_kernel *built(const char *name) {
    const cairn_triton_kernel *kernel = NULL;
    OK(cairn_triton_load(text_of(name), &kernel));
    OK(cairn_triton_build(&kernel, 1));
    return kernel;
}

typedef struct layer {
    cairn_tensor x, w, out, sums;
} layer;

static layer new_layer(cairn_tensor out) {
    return (layer){normal(CAIRN_FLOAT32, SHAPE(ROWS, K_SIZE)),
                   normal(CAIRN_FLOAT16, SHAPE(K_SIZE, COLUMNS)), out,
                   empty(CAIRN_FLOAT32, SHAPE(ROWS))};
}

static cairn_status run_layer(const layer *self, uint64_t rows_read, uint64_t rows_written) {
    const cairn_operand operands[] = {{self->x, CAIRN_READ},
                                      {self->w, CAIRN_READ},
                                      {self->out, CAIRN_READ_WRITE},
                                      {self->sums, CAIRN_READ_WRITE}};
    const uint64_t scalars[] = {rows_read, rows_written, (uint64_t)self->out.strides[0],
                                (uint64_t)self->out.strides[1]};
    CAIRN_TRY(cairn_triton_dispatch(stream, built("layer"), (int32_t[]){3, 1, 1}, operands, 4,
                                    scalars, 4));
    return cairn_stream_synchronize(stream);
}

static void expect_layer(const layer *self, const double *x) {
    const double *w = values_of(&self->w);
    double *out = zeros((int64_t)ROWS * COLUMNS);
    double *sums = zeros(ROWS);
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        for (int k = 0; k < K_SIZE; k++)
            out[i] += x[i / COLUMNS * K_SIZE + k] * w[k * COLUMNS + i % COLUMNS];
        out[i] = exp(out[i]);
        sums[i / COLUMNS] += out[i];
    }
    CLOSE(&self->out, out, 1e-4);
    CLOSE(&self->sums, sums, 1e-4);
}

TEST(a_kernel_writes_any_layout) {
    const cairn_tensor outs[] = {empty(CAIRN_FLOAT32, SHAPE(ROWS, COLUMNS)),
                                 transposed(empty(CAIRN_FLOAT32, SHAPE(COLUMNS, ROWS)), 0, 1)};
    for (int i = 0; i < CAIRN_LENGTH(outs); i++) {
        const layer self = new_layer(outs[i]);
        OK(run_layer(&self, ROWS, ROWS));
        expect_layer(&self, values_of(&self.x));
    }
}

TEST(a_read_past_the_end_gives_zero) {
    layer self = new_layer(empty(CAIRN_FLOAT32, SHAPE(ROWS, COLUMNS)));
    double *x = values_of(&self.x);
    memset(x + (ptrdiff_t)20 * K_SIZE, 0, sizeof *x * (ROWS - 20) * K_SIZE);
    self.x = sliced(self.x, 0, 0, 20);
    OK(run_layer(&self, ROWS, ROWS));
    expect_layer(&self, x);
}

/* The guard bytes round the output are checked when the test ends. */
TEST(a_write_past_the_end_names_the_users_line_and_the_argument) {
    const layer self = new_layer(empty(CAIRN_FLOAT32, SHAPE(ROWS, COLUMNS)));
    FAILS(run_layer(&self, ROWS, ROWS + 1), CAIRN_HOST_CALL_FAILED,
          "layer, instance (2, 0, 0): a write is out of bounds of argument 'result' (element 592, "
          "where it spans 592), at caf\xC3\xA9.py:21");
}

TEST(a_kernel_describes_its_parameters) {
    const cairn_triton_kernel *kernel = built("many_ops");
    const cairn_triton_kernel *plain = built("layer");
    assert_true(kernel->routine.in_order && kernel->writes_through_tables);
    assert_false(plain->routine.in_order || plain->has_pointer_tables);
    assert_ptr_equal(plain, built("layer"));
    assert_int_equal(kernel->parameter_count, 6);
    assert_int_equal(kernel->parameters[0].access, CAIRN_READ);
    assert_int_equal(kernel->parameters[1].access, CAIRN_READ_WRITE);
    assert_int_equal(kernel->parameters[4].kind, CAIRN_PARAMETER_INTEGER);
    assert_int_equal(kernel->parameters[5].kind, CAIRN_PARAMETER_FLOAT);
}

static size_t start_of(const char *text, size_t at, char separator) {
    while (at > 0 && text[at - 1] != separator)
        at--;
    return at;
}

/* Triton keeps the text in a cache on disk. A line or a word is dropped, or replaced by another. */
TEST(damaged_text_is_translated_or_refused) {
    const char *text = text_of("many_ops");
    const size_t size = strlen(text);
    char *damaged = (char *)zeros((int64_t)size);
    int refused = 0;
    const int trials = (int)quick_or_soak(400, 10000);
    for (unsigned trial = 0, seed = 1; trial < (unsigned)trials; trial++) {
        const char separator[2] = {trial % 3 ? ' ' : '\n'};
        const size_t cut = start_of(text, (size_t)rand_r(&seed) % size, *separator);
        const char *other = text + start_of(text, (size_t)rand_r(&seed) % size, *separator);
        sprintf(damaged, "%.*s%.*s%s", (int)cut, text,
                trial % 5 ? (int)strcspn(other, separator) : 0, other,
                trial % 50 ? text + cut + strcspn(text + cut, separator) : "");
        tt_kernel *kernel = NULL;
        const cairn_status status = cairn_tt_translate(damaged, &kernel);
        assert_true(status == CAIRN_OK || status == CAIRN_INVALID_ARGUMENT);
        refused += status != CAIRN_OK;
        cairn_tt_free_kernel(kernel);
    }
    assert_in_range(refused, trials / 4, trials - trials / 20);
}

TEST(folds_treat_nan_as_their_combiners_do) {
    for (int length = CAIRN_LEAST_FOLDED; length <= 16384; length *= 2) {
        float *rows = (float *)zeros((int64_t)3 * length);
        for (int i = 0; i < 3 * length; i++)
            rows[i] =
                i >= 2 * length || i == length + 5 ? NAN : (float)((i * 7 + 3) % length % 16 - 9);
        const float expected[CAIRN_FOLD_COUNT][3] = {{-1.5F * (float)length, NAN, NAN},
                                                     {6, 6, NAN},
                                                     {-9, -9, NAN},
                                                     {6, NAN, NAN},
                                                     {-9, NAN, NAN}};
        rows[length + 6] = 6;
        for (int fold = 0; fold < CAIRN_FOLD_COUNT; fold++) {
            float got[3];
            cairn_cpu_isa->fold(fold, got, rows, 3, length);
            for (int i = 0; i < 3; i++)
                assert_true(isnan(expected[fold][i]) ? isnan(got[i]) : got[i] == expected[fold][i]);
        }
    }
}

static cairn_matrix matrix_of(const cairn_tensor *tensor) {
    return cairn_matrix_in(tensor, 2, 0);
}

static cairn_tensor factor(cairn_dtype dtype, int64_t rows, int64_t columns, bool is_transposed) {
    return is_transposed ? transposed(normal(dtype, SHAPE(columns, rows)), 0, 1)
                         : normal(dtype, SHAPE(rows, columns));
}

TEST(a_step_has_the_bits_of_the_packed_path) {
    const cairn_gemm_kernels *kernels = cairn_cpu_isa->gemm;
    for (unsigned trial = 0, seed = 2; trial < 120; trial++, free_tensors(), free_arrays()) {
        const cairn_dtype dtype =
            (cairn_dtype[]){CAIRN_FLOAT32, CAIRN_FLOAT16, CAIRN_BFLOAT16}[trial % 3];
        cairn_gemm gemm = {.alpha = 1, .beta = (float)(trial / 3 % 2)};
        gemm.rows = 1 << rand_r(&seed) % 7;
        gemm.columns = 1 << rand_r(&seed) % 8;
        gemm.k_size = 1 << rand_r(&seed) % 10;
        const cairn_tensor a = factor(dtype, gemm.rows, gemm.k_size, trial / 6 % 2);
        const cairn_tensor b = factor(dtype, gemm.k_size, gemm.columns, trial / 12 % 2);
        const cairn_tensor bias = factor(CAIRN_FLOAT32, gemm.rows, gemm.columns, false);
        const cairn_tensor packed = empty(CAIRN_FLOAT32, SHAPE(gemm.rows, gemm.columns));
        const cairn_tensor stepped = empty(CAIRN_FLOAT32, SHAPE(gemm.rows, gemm.columns));
        OK(cairn_stream_synchronize(stream));
        gemm.a = matrix_of(&a);
        gemm.b = matrix_of(&b);
        gemm.bias = matrix_of(&bias);
        gemm.out = matrix_of(&packed);
        void *scratch = aligned_alloc(64, kernels->scratch_size(CAIRN_PATH_PACKED, dtype, gemm.rows,
                                                                gemm.columns, gemm.k_size));
        kernels->multiply(CAIRN_PATH_PACKED, &gemm, scratch);
        free(scratch);
        gemm.out = matrix_of(&stepped);
        scratch = aligned_alloc(64, kernels->step_scratch_size(&gemm));
        kernels->multiply_step(&gemm, trial % 2 ? 4096 : 0, -64, scratch);
        free(scratch);
        CLOSE(&stepped, values_of(&packed), 0);
    }
}

MAIN(CASE(a_kernel_writes_any_layout), CASE(a_read_past_the_end_gives_zero),
     CASE(a_write_past_the_end_names_the_users_line_and_the_argument),
     CASE(a_kernel_describes_its_parameters), CASE(damaged_text_is_translated_or_refused),
     CASE(folds_treat_nan_as_their_combiners_do), CASE(a_step_has_the_bits_of_the_packed_path))
