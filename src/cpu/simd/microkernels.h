/* The table of microkernels. A row multiplies one kind of factors with one family of instructions.
 * Each instruction set lists its rows in table.c, best first. */
#ifndef CAIRN_CPU_SIMD_MICROKERNELS_H
#define CAIRN_CPU_SIMD_MICROKERNELS_H

#include <stddef.h>
#include <stdint.h>

struct cairn_gemm;

typedef enum cairn_factors {
    CAIRN_FACTORS_FLOAT,    /* float32, or 16-bit floats that are widened to it */
    CAIRN_FACTORS_BFLOAT16, /* two bfloat16 matrices, as they are */
    CAIRN_FACTORS_INT8,     /* two int8 matrices, summed exactly in int32 */
    CAIRN_FACTORS_QUANTIZED /* quantised activations by a packed weight */
} cairn_factors;

/* What a CPU may have or lack apart from its instruction set. */
typedef enum cairn_cpu_feature {
    CAIRN_AVX_VNNI = 1,
    CAIRN_AVX512_VNNI = 2,
    CAIRN_AVX512_BF16 = 4,
    /* AMD's bf16 dot product has twice the rate of its FMA. Intel's gains nothing on it. */
    CAIRN_FAST_BF16 = 8,
    /* One stream from memory is as fast as several far apart: measured on Zen 5, assumed of 4. */
    CAIRN_FAST_SINGLE_STREAM = 16
} cairn_cpu_feature;

typedef struct cairn_microkernel {
    const char *name;
    cairn_factors factors;
    unsigned needs;              /* a mask of cairn_cpu_feature */
    int tile_rows, tile_columns; /* its register tile, which blocks should be multiples of */
    /* Enough for any GEMM up to this size, in whole cache lines. */
    size_t (*scratch_size)(int64_t rows, int64_t columns, int64_t k_size);
    /* One thread's GEMM: packs what it needs, and runs the tile over the output. */
    void (*multiply)(const struct cairn_gemm *gemm, void *scratch);
} cairn_microkernel;

/* Every row for two plain matrices is one of these. Its `multiply` is the packed path. */
typedef struct cairn_dense_microkernel {
    cairn_microkernel row;
    int format;              /* a word_format */
    int dot_rows, axpy_rows; /* up to so many rows, those paths beat packing */
} cairn_dense_microkernel;

/* What this CPU has. Set once, by cairn_cpu_start. */
extern unsigned cairn_cpu_features;

/* The best row that this CPU can run, or NULL. Every CPU has one for all but BFLOAT16. */
const cairn_microkernel *cairn_microkernel_for(cairn_factors factors);

#endif
