/* An op is plain data: an opcode, operands that name their buffers, and attributes. Queueing and
 * running are things done with this record, and it is complete without them. */
#ifndef CAIRN_IR_OP_H
#define CAIRN_IR_OP_H

#include "cairn/dispatch.h"
#include "cairn/quantized.h"
#include "ir/program.h"
#include "ir/window.h"

/* The access of an operand that is left out, or that only gives a kernel an index. */
#define CAIRN_UNTOUCHED ((cairn_access)0)

typedef enum cairn_opcode {
#define OPCODE(constant, ...) CAIRN_OP_##constant,
#include "ir/opcodes.def"
    CAIRN_OPCODE_COUNT
} cairn_opcode;

/* Draw d of an op uses the Philox counters that follow from offset + 4 d. */
typedef struct cairn_random_key {
    uint64_t seed, offset;
} cairn_random_key;

enum { CAIRN_REDUCTION_LANES = 16 };

/* The order in which a row is reduced, which every executor must keep. The row, in row-major order,
 * is cut into chunks. Within a chunk, element i goes to lane i % lanes, and each lane accumulates
 * its elements in order. Then the upper half of the lanes is combined into the lower until one is
 * left, and the chunks' results are combined in order. */
typedef struct cairn_reduction_order {
    int lanes; /* 1 or CAIRN_REDUCTION_LANES */
    int64_t chunk;
} cairn_reduction_order;

/* Every operand broadcasts to `shape`. */
typedef struct cairn_kernel_attributes {
    const cairn_program *program;
    int rank;
    uint32_t reduced; /* bit i: axis i */
    cairn_reduction_order order;
    int64_t shape[CAIRN_MAX_RANK];
    cairn_word scalars[CAIRN_MAX_SCALARS];
} cairn_kernel_attributes;

enum { CAIRN_MATMUL_OUT, CAIRN_MATMUL_A, CAIRN_MATMUL_B, CAIRN_MATMUL_BIAS, CAIRN_MATMUL_OPERANDS };

/* An op with groups has one more operand: int64 [groups + 1], where each group's rows start, and
 * where the last one's end. B and the bias have a first axis of groups. If the bounds are on K, OUT
 * has it instead. A quantised backward op's A is the gradient, and in the place of a bias it has
 * room for one widened weight. */
enum {
    CAIRN_GROUP_WIDENED = CAIRN_MATMUL_BIAS,
    CAIRN_GROUP_BOUNDS = CAIRN_MATMUL_OPERANDS,
    CAIRN_GROUP_OPERANDS
};

typedef struct cairn_matmul_attributes {
    float alpha, beta;
    bool fixed_order; /* sum in the one order that depends on neither strides nor row count */
    /* The executor's choice of GEMM path, which a tile takes from the whole op; 0 if open. */
    int path;
    bool is_transposed;
    bool bounds_k;  /* a group matmul's bounds are on K, and not on its rows */
    bool is_member; /* of an op with groups, whose workspace has no room for threads to split K */
} cairn_matmul_attributes;

/* A convolution has a matmul's operands. OUT and A are images, and B is the weight as [K, output
 * channels], where K counts a group's input channels and the taps. The shapes give the groups.
 *
 * Its weight gradient has an input as A, the output's gradient as B, and no bias. OUT is [a group's
 * input channels, taps, output channels]. */
typedef enum cairn_convolution_method {
    CAIRN_IMPLICIT_GEMM,
    CAIRN_DEPTHWISE, /* each group has one channel in and one out */
    CAIRN_WINOGRAD   /* one group, 3 by 3 taps, and no stride or dilation */
} cairn_convolution_method;

typedef struct cairn_convolution_attributes {
    cairn_window windows[CAIRN_SPATIAL_AXES];
    cairn_convolution_method method;
    bool taps_are_inner; /* K runs over the taps of each channel, and not the other way round */
    /* A weight gradient sums each box of so many output pixels, and adds those sums in order. */
    int64_t box[CAIRN_CHANNEL_AXIS];
} cairn_convolution_attributes;

/* Pack writes a weight from floats or, if it has scales, from codes. Quantising activations has the
 * first two of these operands. A quantised matmul has a matmul's: A is the activations that were
 * quantised, and B the packed weight. */
enum {
    CAIRN_PACK_OUT,
    CAIRN_PACK_SOURCE,
    CAIRN_PACK_SCALES,
    CAIRN_PACK_OFFSETS,
    CAIRN_PACK_SUBSCALES,
    CAIRN_PACK_SUBOFFSETS,
    CAIRN_PACK_OPERANDS
};

enum {
    CAIRN_DEQUANTIZE_OUT,
    CAIRN_DEQUANTIZE_WEIGHT,
    CAIRN_DEQUANTIZE_INDICES,
    CAIRN_DEQUANTIZE_OPERANDS
};

typedef struct cairn_quantized_attributes {
    cairn_weight_format format;
    int64_t rows, columns; /* of the whole weight, of which a tile may have fewer rows */
    bool fixed_order;      /* of a backward op's matmuls */
} cairn_quantized_attributes;

/* Forward has the operands before GRAD_OUT, and backward has all. */
enum {
    CAIRN_ATTENTION_QUERY,
    CAIRN_ATTENTION_KEY,
    CAIRN_ATTENTION_VALUE,
    CAIRN_ATTENTION_MASK,
    CAIRN_ATTENTION_OUT,
    CAIRN_ATTENTION_LOGSUMEXP,
    CAIRN_ATTENTION_RANDOM_KEY,
    CAIRN_ATTENTION_STATISTICS,
    CAIRN_ATTENTION_GRAD_OUT,
    CAIRN_ATTENTION_GRAD_QUERY,
    CAIRN_ATTENTION_GRAD_KEY,
    CAIRN_ATTENTION_GRAD_VALUE,
    CAIRN_ATTENTION_OPERANDS
};

typedef struct cairn_attention_attributes {
    float scale;
    double dropout;
    bool causal, fixed_order;
    bool
        is_blocked; /* a tile takes the blocked kernel from the whole op, however few its queries */
    int64_t diagonal;
    /* Dropout numbers the scores of the whole op. This is the number of the first one here, and the
     * step to the next batch item's, head's and query's. */
    uint64_t first_score, score_steps[3];
} cairn_attention_attributes;

/* Its operands are in ir/paged_attention.h. */
typedef struct cairn_paged_attention_attributes {
    float scale;
    int64_t before, after;
    bool aligns_ends, packs_queries, packs_keys, scales_follow_sequences, fixed_order;
} cairn_paged_attention_attributes;

/* Gather copies from the table to the list, and scatter the other way. The list has the shape that
 * the op walks, and the indices broadcast to it. Both have one dtype, except that 16-bit floats may
 * be added into a float32 table. */
enum { CAIRN_INDEXED_TABLE, CAIRN_INDEXED_LIST, CAIRN_INDEXED_FIRST_INDEX };

typedef struct cairn_indexed_attributes {
    int first_axis;              /* index k picks along the table's axis first_axis + k */
    int follows[CAIRN_MAX_RANK]; /* the table's axis that each list axis walks, or -1 */
    bool wrap, accumulate;
} cairn_indexed_attributes;

/* Scan, sort and search work along the last axis. Sort's values or indices may be left out. Search
 * gives, for each of a row's needles, how many of its sorted inputs are not above it. */
enum { CAIRN_LINE_INPUT, CAIRN_LINE_VALUES, CAIRN_LINE_INDICES, CAIRN_LINE_OPERANDS };

typedef struct cairn_line_attributes {
    cairn_reducer reducer;
    bool descending;
} cairn_line_attributes;

/* Pooling, interpolation and their gradients, which ir/resampling.h explains. All three operands
 * are images. Only a maximum has indices, which are shaped like the forward op's output. */
enum { CAIRN_RESAMPLE_OUT, CAIRN_RESAMPLE_SOURCE, CAIRN_RESAMPLE_INDICES, CAIRN_RESAMPLE_OPERANDS };

typedef enum cairn_filter {
    CAIRN_FILTER_MAX,
    CAIRN_FILTER_AVERAGE,
    CAIRN_FILTER_NEAREST,
    CAIRN_FILTER_NEAREST_EXACT,
    CAIRN_FILTER_LINEAR,
    CAIRN_FILTER_CUBIC
} cairn_filter;

typedef struct cairn_resampled_axis {
    int64_t inputs, outputs;         /* of the whole forward op */
    int64_t out_start, source_start; /* where a tile's operands begin in the whole op's */
    cairn_window window;             /* for pooling; with no taps, it is adaptive */
    float step;                      /* for interpolation: inputs for each output */
} cairn_resampled_axis;

typedef struct cairn_resample_attributes {
    cairn_filter filter;
    bool is_backward; /* SOURCE is the output's gradient, and OUT the input's */
    bool align_corners, counts_padding;
    int64_t divisor; /* of an average, or 0 for its window's count */
    cairn_resampled_axis axes[CAIRN_SPATIAL_AXES];
} cairn_resample_attributes;

typedef struct cairn_host_attributes {
    cairn_host_function function;
    void *context;
} cairn_host_attributes;

/* Far above what a routine needs, and low enough that no count or size overflows. */
#define CAIRN_MAX_INSTANCES 0x1p40
enum { CAIRN_MAX_SCRATCH = 1 << 30, CAIRN_MAX_DISPATCH_ARGUMENTS = 4096 };

/* The routine sees the first `routine_operands` operands. The rest only name other bytes that it
 * may touch, such as the gaps in a view. */
typedef struct cairn_dispatch_attributes {
    cairn_dispatch_routine routine;
    int32_t grid[3];
    int routine_operands, scalar_count;
    const uint64_t *scalars; /* whoever keeps a copy of the op keeps one of these too */
    bool is_generated;
} cairn_dispatch_attributes;

typedef struct cairn_op {
    cairn_opcode opcode;
    int operand_count;
    cairn_operand *operands;
    const char *name; /* for messages; outlives the op */
    cairn_random_key random;
    union {
        cairn_kernel_attributes kernel;
        cairn_matmul_attributes matmul;
        cairn_convolution_attributes convolution;
        cairn_quantized_attributes quantized;
        cairn_attention_attributes attention;
        cairn_paged_attention_attributes paged_attention;
        cairn_indexed_attributes indexed;
        cairn_line_attributes line;
        cairn_resample_attributes resample;
        cairn_host_attributes host;
        cairn_dispatch_attributes dispatch;
    };
} cairn_op;

/* `tensor` may be NULL, for an operand that is left out. */
static inline cairn_operand cairn_operand_of(const cairn_tensor *tensor, cairn_access access) {
    return tensor ? (cairn_operand){*tensor, access} : (cairn_operand){.access = CAIRN_UNTOUCHED};
}

static inline const cairn_tensor *cairn_op_tensor(const cairn_op *op, int operand) {
    return &op->operands[operand].tensor;
}

static inline bool cairn_op_has(const cairn_op *op, int operand) {
    return op->operands[operand].access != CAIRN_UNTOUCHED;
}

/* The bytes of scalars that lie outside the op's record. Only a dispatch has any. */
static inline size_t cairn_op_scalar_bytes(const cairn_op *op) {
    return op->opcode == CAIRN_OP_DISPATCH ? (size_t)op->dispatch.scalar_count * sizeof(uint64_t)
                                           : 0;
}

/* Fixes a kernel's reduction order from its shape, and its strides unless `ignore_strides`. */
void cairn_op_choose_reduction_order(cairn_op *op, bool ignore_strides);

/* A short op is a plain kernel that costs less to run than to hand to another thread. Its operands
 * are single inputs, or row-major with the op's shape, and no output clobbers an input. So it is
 * valid. Gives its points, or 0 for any other kernel. The operands are each sound. */
int64_t cairn_op_short_points(const cairn_op *op);

#endif
