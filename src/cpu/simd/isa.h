/* The kernels that one instruction set provides. This folder is compiled once for each set, and
 * nothing in it starts threads or fails. A "register" here is the interpreter's: an array in L1. */
#ifndef CAIRN_CPU_SIMD_ISA_H
#define CAIRN_CPU_SIMD_ISA_H

#include "cpu/simd/microkernels.h"
#include "ir/quantized.h"

/* One arithmetic primitive over `count` values. `out` may be exactly one of the arguments. */
typedef void (*cairn_primitive_loop)(void *out, const void *a, const void *b, const void *c,
                                     int64_t count);

typedef struct cairn_primitive_loops {
    cairn_primitive_loop of[CAIRN_ARITHMETIC_COUNT]
                           [CAIRN_TYPE_COUNT]; /* by the first argument's type */
} cairn_primitive_loops;

/* A rectangle that is strided in memory, and has rows `pitch` apart in a register. */
typedef struct cairn_grid {
    int64_t rows, columns, row_stride, column_stride, pitch;
} cairn_grid;

static inline cairn_grid cairn_run_of(int64_t count, int64_t stride) {
    return (cairn_grid){1, count, 0, stride, count};
}

typedef void (*cairn_transfer)(void *to, const void *from, const cairn_grid *grid);

/* Moves elements between table[offsets[i]] and list[i * stride]. NULL offsets mean that both are
 * contiguous. */
typedef void (*cairn_indexed_move)(void *table, const int64_t *offsets, void *list, int64_t stride,
                                   int64_t count);

/* Loads and stores convert between a dtype and the type that holds it. */
typedef struct cairn_transfers {
    cairn_transfer load[CAIRN_DTYPE_COUNT], store[CAIRN_DTYPE_COUNT];
    cairn_indexed_move gather[CAIRN_DTYPE_COUNT], scatter[CAIRN_DTYPE_COUNT],
        scatter_add[CAIRN_DTYPE_COUNT];
    cairn_indexed_move add_to_float32[CAIRN_DTYPE_COUNT]; /* from a list of 16-bit floats */
} cairn_transfers;

typedef struct cairn_reductions {
    /* Reduces each row of a block into its lanes, which start afresh if `first` is set. With
     * `results` the lanes are then combined; without, the block is one row, and they are kept. */
    void (*across[CAIRN_REDUCER_COUNT][CAIRN_TYPE_COUNT])(cairn_word *results, cairn_word *lanes,
                                                          bool first, const void *block,
                                                          int64_t rows, int64_t columns);
    /* Reduces each column of a block into its result. */
    void (*down[CAIRN_REDUCER_COUNT][CAIRN_TYPE_COUNT])(cairn_word *results, bool first,
                                                        const void *block, int64_t rows,
                                                        int64_t columns);
} cairn_reductions;

typedef struct cairn_matrix {
    char *data;
    cairn_dtype dtype;
    int64_t row_stride, column_stride;
} cairn_matrix;

static inline cairn_matrix cairn_transposed(cairn_matrix matrix) {
    return (cairn_matrix){matrix.data, matrix.dtype, matrix.column_stride, matrix.row_stride};
}

static inline cairn_matrix cairn_matrix_from(cairn_matrix matrix, int64_t row, int64_t column) {
    matrix.data +=
        (row * matrix.row_stride + column * matrix.column_stride) * cairn_dtype_bytes(matrix.dtype);
    return matrix;
}

/* The matrix at `offset` elements into a view that broadcasts to `rank` axes. A view that is empty
 * or left out gives a dummy with strides of 0, which is safe to pass to cairn_matrix_from. */
static inline cairn_matrix cairn_matrix_in(const cairn_tensor *view, int rank, int64_t offset) {
    static float nowhere;
    char *data = cairn_view_data(view);
    if (!data)
        return (cairn_matrix){(char *)&nowhere, view->dtype, 0, 0};
    return (cairn_matrix){data + offset * cairn_dtype_bytes(view->dtype), view->dtype,
                          cairn_broadcast_stride(view, rank, rank - 2),
                          cairn_broadcast_stride(view, rank, rank - 1)};
}

/* Word (i, k) of an indirect matrix, a float or two bfloat16, is at data[rows[i] + steps[k]]. */
typedef struct cairn_indirect_matrix {
    const float *data;
    const int32_t *rows, *steps;
} cairn_indirect_matrix;

/* out = alpha * a b + beta * bias. Each matrix is float32, bfloat16 or float16. The bias is not
 * read if beta is 0. Otherwise it has out's dtype, and may be `out` itself. Or the factors are
 * int8 and `out` is int32; then alpha is 1, and beta is 0 or 1. */
typedef struct cairn_gemm {
    int64_t rows, columns, k_size;
    cairn_matrix a, b, out, bias;
    float alpha, beta;
    /* NULL, or called with each block of `out` as soon as it is written. */
    void (*written)(void *context, int64_t top, int64_t left, int64_t rows, int64_t columns);
    void *context;
    /* If not NULL, the rows of `a` are cairn_activations, and those of b are a weight's panels. */
    const cairn_weight_format *format;
    /* The last three are for the packed path. If not NULL, this stands for the data of `a`. */
    const cairn_indirect_matrix *indirect;
    /* b had the strides (1, K), and each strip of tile_columns columns has been transposed where it
     * lies, a word at a time. Only the weight's last strip may be narrower. */
    bool b_is_packed;
    bool b_is_cached; /* so it is not worth streaming */
} cairn_gemm;

static inline cairn_gemm cairn_gemm_transposed(const cairn_gemm *gemm) {
    cairn_gemm other = *gemm;
    other.rows = gemm->columns;
    other.columns = gemm->rows;
    other.a = cairn_transposed(gemm->b);
    other.b = cairn_transposed(gemm->a);
    other.out = cairn_transposed(gemm->out);
    other.bias = cairn_transposed(gemm->bias);
    return other;
}

/* Each path sums in its own order, which does not depend on which columns are computed together.
 * PACKED's depends only on K. */
typedef enum cairn_gemm_path {
    CAIRN_PATH_PACKED, /* many rows */
    CAIRN_PATH_AXPY,   /* few rows, with b read in place along its rows */
    CAIRN_PATH_DOT,    /* few rows, with b read in place along its columns */
    CAIRN_PATH_COUNT
} cairn_gemm_path;

/* Each path sums K in blocks of this size and then adds the blocks' sums in order, which fixes its
 * bits. A PACKED panel of one block stays in L1, and a DOT block holds whole columns of usual
 * weights. PACKED's block is in 32-bit words, each of `depth` elements. */
enum { CAIRN_AXPY_K_BLOCK = 128, CAIRN_PACKED_K_BLOCK = 384, CAIRN_DOT_K_BLOCK = 4096 };

typedef struct cairn_gemm_kernels {
    /* How many steps of K one instruction takes, for two factors of this dtype. */
    int64_t (*depth)(cairn_dtype dtype);
    cairn_gemm_path (*choose_path)(const cairn_gemm *gemm, bool fixed_order);
    /* Enough for any GEMM up to this size, in whole cache lines. Factors of two dtypes count as
     * float32. */
    size_t (*scratch_size)(cairn_gemm_path path, cairn_dtype dtype, int64_t rows, int64_t columns,
                           int64_t k_size);
    void (*multiply)(cairn_gemm_path path, const cairn_gemm *gemm, void *scratch);
    /* Finishes an AXPY GEMM whose K blocks were computed separately, as sums[block][row][pitch]. */
    void (*sum_k_blocks)(const cairn_gemm *gemm, float *sums, int64_t pitch);
    /* One step of a blocked loop, with the PACKED path's bits. Its sizes are powers of two, `out`
     * and the bias are contiguous 32-bit blocks, alpha is 1 and beta 0 or 1. The next step's
     * factors are likely to lie so many bytes further on, unless that is 0. */
    size_t (*step_scratch_size)(const cairn_gemm *gemm);
    void (*multiply_step)(const cairn_gemm *gemm, int64_t a_shift, int64_t b_shift, void *scratch);
} cairn_gemm_kernels;

/* A panel has `rows` rows, 16 at most. */
typedef struct cairn_quantized_kernels {
    void (*quantize_activations)(cairn_activations *out, cairn_matrix row, int64_t columns,
                                 const cairn_weight_format *format);
    void (*dequantize_row)(cairn_matrix out, const char *panel, int64_t row, int64_t columns,
                           const cairn_weight_format *format);
    /* Scratch holds a panel's group as floats. False if some value cannot be quantised. */
    bool (*quantize_panel)(char *panel, cairn_matrix values, int64_t rows, int64_t columns,
                           const cairn_weight_format *format, void *scratch);
    /* `lists` is indexed like a pack op's operands. False if some value does not fit the format. */
    bool (*pack_panel)(char *panel, const cairn_matrix *lists, int64_t rows, int64_t columns,
                       const cairn_weight_format *format);
} cairn_quantized_kernels;

typedef struct cairn_isa {
    const char *name, *maths_library;
    const char *compiler_flags; /* for generated code */
    int lanes;                  /* floats in a vector */
    const cairn_primitive_loops *loops;
    const cairn_transfers *transfers;
    const cairn_reductions *reductions;
    const cairn_gemm_kernels *gemm;
    const cairn_microkernel *const *microkernels; /* ends with NULL */
    const struct cairn_convolution_kernels *convolution;
    const cairn_quantized_kernels *quantized;
    const struct cairn_attention_kernels *attention;
    const struct cairn_decoding_kernels *decoding;
    const struct cairn_paged_kernels *paged_attention;
    const struct cairn_resampling_kernels *resampling;
    const struct cairn_idiom_kernels *idioms;
    void (*fold)(int fold, float *out, const float *in, int64_t rows,
                 int64_t columns); /* folds.h */
    /* Two whole groups of 64 words, laid out as philox.c describes. */
    void (*philox)(uint32_t *out, uint64_t seed, uint64_t high_words, uint64_t first_group);
    /* The bits of the elements from `index` on. */
    void (*random_bits)(uint32_t *out, cairn_random_key key, uint64_t index, int64_t count);
} cairn_isa;

extern const cairn_isa cairn_isa_baseline, cairn_isa_avx2, cairn_isa_avx512;

/* Both are set once, by cairn_cpu_start. */
extern const cairn_isa *cairn_cpu_isa;
extern size_t cairn_cpu_l2_size;

#endif
