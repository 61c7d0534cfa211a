/* One thread's GEMM: chooses a path and runs it. */
#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/gemm/paths.h"

/* Up to these row counts, reading b in place beats packing it. */
enum { AXPY_ROWS = 10, DOT_ROWS = VEC_LANES > 8 ? 24 : 12 };

static cairn_gemm_path choose_path(const cairn_gemm *gemm, bool fixed_order) {
    if (fixed_order)
        return CAIRN_PATH_PACKED;
    if (gemm->rows <= DOT_ROWS && gemm->b.row_stride == 1 &&
        gemm->k_size >= VEC_LANES * cairn_max(gemm->rows / 2, 1))
        return CAIRN_PATH_DOT;
    if (gemm->rows <= AXPY_ROWS && gemm->b.column_stride == 1)
        return CAIRN_PATH_AXPY;
    return CAIRN_PATH_PACKED;
}

static const struct {
    int64_t (*floats)(int64_t rows, int64_t columns, int64_t k_size);
    void (*multiply)(const cairn_gemm *gemm, float *scratch);
} paths[CAIRN_PATH_COUNT] = {
    [CAIRN_PATH_PACKED] = {ISA(packed_floats), ISA(multiply_packed)},
    [CAIRN_PATH_AXPY] = {ISA(axpy_floats), ISA(multiply_axpy)},
    [CAIRN_PATH_DOT] = {ISA(dot_floats), ISA(multiply_dot)},
};

static size_t scratch_size(cairn_gemm_path path, int64_t rows, int64_t columns, int64_t k_size) {
    if (path != CAIRN_PATH_PACKED)
        rows = cairn_min(rows, path == CAIRN_PATH_DOT ? DOT_ROWS : AXPY_ROWS);
    int64_t floats =
        paths[path].floats(cairn_max(rows, 1), cairn_max(columns, 1), cairn_max(k_size, 1));
    return (size_t)cairn_round_up(floats, LINE_FLOATS) * sizeof(float);
}

static void multiply(cairn_gemm_path path, const cairn_gemm *gemm, void *scratch) {
    static const float zeros[VEC_LANES];
    if (gemm->rows == 0 || gemm->columns == 0)
        return;
    if (gemm->k_size > 0) {
        paths[path].multiply(gemm, scratch);
        return;
    }
    for (int64_t left = 0; left < gemm->columns; left += VEC_LANES)
        ISA(finish_block)
    (gemm, 0, left, zeros, 0, gemm->rows, cairn_min(VEC_LANES, gemm->columns - left));
}

const cairn_gemm_kernels ISA(gemm) = {choose_path, scratch_size, multiply, ISA(sum_k_blocks)};
