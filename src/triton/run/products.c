#include "triton/run/products.h"

#include "cpu/simd/isa.h"
#include "triton/types.h"

static cairn_dtype dtype_of(const tt_product *product) {
    const tt_element element = (tt_element)product->element;
    return element == TT_I8     ? CAIRN_INT8
           : element == TT_F16  ? CAIRN_FLOAT16
           : element == TT_BF16 ? CAIRN_BFLOAT16
                                : CAIRN_FLOAT32;
}

static cairn_matrix matrix_of(tt_affine factor, cairn_dtype dtype) {
    const int shift = __builtin_ctzll((uint64_t)cairn_dtype_bytes(dtype));
    return (cairn_matrix){tt_address(factor.at), dtype, factor.down >> shift,
                          factor.across >> shift};
}

static double element_at(tt_affine factor, int64_t row, int64_t column) {
    return *(const double *)tt_address(factor.at + row * factor.down + column * factor.across);
}

static void multiply_doubles(const tt_product *product) {
    const double *addend = product->addend;
    for (int64_t i = 0; i < product->rows; i++) {
        double *row = (double *)product->out + i * product->columns;
        for (int64_t j = 0; j < product->columns; j++)
            row[j] = addend ? addend[i * product->columns + j] : 0;
        for (int64_t k = 0; k < product->k_size; k++)
            for (int64_t j = 0; j < product->columns; j++)
                row[j] += element_at(product->a, i, k) * element_at(product->b, k, j);
    }
}

static cairn_gemm gemm_of(const tt_product *product) {
    const cairn_dtype dtype = dtype_of(product);
    const cairn_dtype sums = dtype == CAIRN_INT8 ? CAIRN_INT32 : CAIRN_FLOAT32;
    return (cairn_gemm){.rows = product->rows,
                        .columns = product->columns,
                        .k_size = product->k_size,
                        .a = matrix_of(product->a, dtype),
                        .b = matrix_of(product->b, dtype),
                        .out = {product->out, sums, product->columns, 1},
                        .bias = {product->addend ? (char *)product->addend : product->out, sums,
                                 product->columns, 1},
                        .alpha = 1,
                        .beta = product->addend ? 1.0F : 0.0F};
}

int64_t cairn_tt_product_scratch(const tt_product *product) {
    const cairn_gemm gemm = gemm_of(product);
    return (int64_t)cairn_cpu_isa->gemm->step_scratch_size(&gemm);
}

/* A loop most often moves its factors by the same amount each time. */
static int64_t shift_since(int64_t *earlier, int64_t at) {
    const int64_t shift = *earlier ? at - *earlier : 0;
    *earlier = at;
    return shift;
}

void cairn_tt_multiply(const tt_product *product, int64_t earlier[2]) {
    if (product->element == TT_F64) {
        multiply_doubles(product);
        return;
    }
    const cairn_gemm gemm = gemm_of(product);
    cairn_cpu_isa->gemm->multiply_step(&gemm, shift_since(&earlier[0], product->a.at),
                                       shift_since(&earlier[1], product->b.at), product->scratch);
}
