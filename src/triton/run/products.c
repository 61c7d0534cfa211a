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

int64_t cairn_tt_product_scratch(const tt_product *product) {
    return (int64_t)cairn_cpu_isa->gemm->scratch_size(
        CAIRN_PATH_PACKED, dtype_of(product), product->rows, product->columns, product->k_size);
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

void cairn_tt_multiply(const tt_product *product) {
    if (product->element == TT_F64) {
        multiply_doubles(product);
        return;
    }
    const cairn_dtype dtype = dtype_of(product);
    const cairn_matrix out = {product->out, dtype == CAIRN_INT8 ? CAIRN_INT32 : CAIRN_FLOAT32,
                              product->columns, 1};
    cairn_gemm gemm = {.rows = product->rows,
                       .columns = product->columns,
                       .k_size = product->k_size,
                       .a = matrix_of(product->a, dtype),
                       .b = matrix_of(product->b, dtype),
                       .out = out,
                       .bias = out,
                       .alpha = 1,
                       .beta = product->addend != NULL};
    if (product->addend)
        gemm.bias.data = (char *)product->addend;
    cairn_cpu_isa->gemm->multiply(CAIRN_PATH_PACKED, &gemm, product->scratch);
}
