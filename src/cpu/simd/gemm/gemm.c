/* One thread's GEMM: chooses a microkernel and a path, and runs them. */
#include "cpu/simd/gemm/microkernel.h"
#include "cpu/simd/gemm/paths.h"
#include "ir/strides.h"

_Static_assert((int)MOST_DOT_ROWS <= (int)CAIRN_MOST_UNPACKED_ROWS,
               "the layout pass counts on larger products taking the packed path");

enum { MOST_SMALL_FLOATS = 1 << 15 };

static size_t bytes_of(int64_t floats) {
    return (size_t)cairn_round_up(floats, LINE_FLOATS) * sizeof(float);
}

static size_t packed_size(int64_t rows, int64_t columns, int64_t k_size, word_format format) {
    return bytes_of(ISA(packed_floats)(cairn_max(rows, 1), cairn_max(columns, 1),
                                       cairn_ceil_div(cairn_max(k_size, 1), word_depth(format))));
}

/* Finishes a GEMM that has nothing to multiply, and returns whether this is one. */
static bool finish_if_empty(const cairn_gemm *gemm) {
    static const float zeros[VEC_LANES];
    if (gemm->rows == 0 || gemm->columns == 0)
        return true;
    for (int64_t left = 0; gemm->k_size == 0 && left < gemm->columns; left += VEC_LANES)
        ISA(finish_block)
    (gemm, 0, left, zeros, 0, gemm->rows, cairn_min(VEC_LANES, gemm->columns - left));
    return gemm->k_size == 0;
}

#define DEFINE_ROW(row, factors, needs, format, dot_rows, axpy_rows)                               \
    static size_t row##_size(int64_t rows, int64_t columns, int64_t k_size) {                      \
        return packed_size(rows, columns, k_size, format);                                         \
    }                                                                                              \
    static void row##_multiply(const cairn_gemm *gemm, void *scratch) {                            \
        if (!finish_if_empty(gemm))                                                                \
            ISA(multiply_packed)(gemm, scratch, format);                                           \
    }                                                                                              \
    const cairn_dense_microkernel ISA(row) = {{#row, CAIRN_FACTORS_##factors, needs, TILE_ROWS,    \
                                               TILE_COLUMNS, row##_size, row##_multiply},          \
                                              format,                                              \
                                              dot_rows,                                            \
                                              axpy_rows};

DEFINE_ROW(float32_fma, FLOAT, 0, ONE_FLOAT, VEC_LANES > 8 ? MOST_DOT_ROWS : 12, 10)
DEFINE_ROW(int8_pairs, INT8, 0, TWO_INT16, 12, 3)
#ifdef VEC_VNNI
DEFINE_ROW(int8_vnni, INT8, VEC_VNNI, FOUR_INT8, VEC_LANES - 1, 2)
#endif
#ifdef CAIRN_FOR_AVX512
DEFINE_ROW(bfloat16_dot, BFLOAT16, CAIRN_FAST_BF16, TWO_BFLOAT16, MOST_DOT_ROWS, 4)
#endif

/* The dtypes and the CPU alone decide, so the packed path's bits depend on nothing else. */
static const cairn_dense_microkernel *microkernel_for(cairn_dtype a, cairn_dtype b) {
    const cairn_microkernel *row = NULL;
    if (a == CAIRN_INT8)
        row = cairn_microkernel_for(CAIRN_FACTORS_INT8);
    else if (a == CAIRN_BFLOAT16 && b == CAIRN_BFLOAT16)
        row = cairn_microkernel_for(CAIRN_FACTORS_BFLOAT16);
    return row ? (const cairn_dense_microkernel *)row : &ISA(float32_fma);
}

static int64_t depth(cairn_dtype dtype) {
    return word_depth((word_format)microkernel_for(dtype, dtype)->format);
}

static cairn_gemm_path choose_path(const cairn_gemm *gemm, bool fixed_order) {
    const cairn_dense_microkernel *kernel = microkernel_for(gemm->a.dtype, gemm->b.dtype);
    if (fixed_order)
        return CAIRN_PATH_PACKED;
    if (gemm->rows <= kernel->dot_rows && gemm->b.row_stride == 1 &&
        gemm->k_size >= VEC_LANES * cairn_max(gemm->rows / 2, 1))
        return CAIRN_PATH_DOT;
    if (gemm->rows <= kernel->axpy_rows && gemm->b.column_stride == 1)
        return CAIRN_PATH_AXPY;
    return CAIRN_PATH_PACKED;
}

static size_t scratch_size(cairn_gemm_path path, cairn_dtype dtype, int64_t rows, int64_t columns,
                           int64_t k_size) {
    const cairn_dense_microkernel *kernel = microkernel_for(dtype, dtype);
    if (path == CAIRN_PATH_PACKED)
        return kernel->row.scratch_size(rows, columns, k_size);
    bool is_dot = path == CAIRN_PATH_DOT;
    rows = cairn_max(cairn_min(rows, is_dot ? kernel->dot_rows : kernel->axpy_rows), 1);
    return bytes_of((is_dot ? ISA(dot_floats) : ISA(axpy_floats))(rows, cairn_max(columns, 1),
                                                                  cairn_max(k_size, 1)));
}

static void multiply(cairn_gemm_path path, const cairn_gemm *gemm, void *scratch) {
    const cairn_dense_microkernel *kernel = microkernel_for(gemm->a.dtype, gemm->b.dtype);
    if (path == CAIRN_PATH_PACKED || gemm->rows == 0 || gemm->columns == 0 || gemm->k_size == 0)
        kernel->row.multiply(gemm, scratch);
    else if (path == CAIRN_PATH_DOT)
        ISA(multiply_dot)(gemm, scratch, (word_format)kernel->format);
    else
        ISA(multiply_axpy)(gemm, scratch);
}

static bool is_small(const cairn_gemm *gemm) {
    return microkernel_for(gemm->a.dtype, gemm->b.dtype)->format == ONE_FLOAT &&
           gemm->rows >= ROW_STEP && gemm->columns >= VEC_LANES &&
           gemm->k_size <= CAIRN_PACKED_K_BLOCK &&
           gemm->k_size * gemm->columns <= MOST_SMALL_FLOATS;
}

static size_t step_scratch_size(const cairn_gemm *gemm) {
    if (is_small(gemm))
        return bytes_of((gemm->rows + cairn_max(gemm->columns, TILE_COLUMNS)) * gemm->k_size);
    return scratch_size(CAIRN_PATH_PACKED, gemm->a.dtype, gemm->rows, gemm->columns, gemm->k_size);
}

static void multiply_step(const cairn_gemm *gemm, int64_t a_shift, int64_t b_shift, void *scratch) {
    if (is_small(gemm))
        ISA(multiply_small)(gemm, a_shift, b_shift, scratch);
    else
        multiply(CAIRN_PATH_PACKED, gemm, scratch);
}

const cairn_gemm_kernels ISA(gemm) = {depth,        choose_path,       scratch_size,
                                      multiply,     ISA(sum_k_blocks), step_scratch_size,
                                      multiply_step};
