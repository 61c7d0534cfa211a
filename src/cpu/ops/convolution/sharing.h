/* How threads share a convolution: each task takes a box of pixels and a range of output channels.
 * No choice here changes a bit. */
#ifndef CAIRN_CPU_OPS_CONVOLUTION_SHARING_H
#define CAIRN_CPU_OPS_CONVOLUTION_SHARING_H

#include "cpu/ops/convolution/patches.h"

typedef struct cairn_convolution_shares {
    int64_t box[CAIRN_CHANNEL_AXIS]; /* for Winograd's method, whole squares */
    int64_t columns, column_blocks, tasks;
    bool is_shared; /* or else it is too quick for that, and one thread runs all the tasks */
} cairn_convolution_shares;

cairn_convolution_shares cairn_share_convolution(const cairn_op *op);

/* The width of a strip of a packed weight. */
static inline int64_t cairn_strip_columns(void) {
    return cairn_microkernel_for(CAIRN_FACTORS_FLOAT)->tile_columns;
}

/* The output channels that are multiplied at once, of a range of `columns`: a block of a depthwise
 * op's, or those of one group. */
static inline int64_t cairn_slab_columns(const cairn_op *op, int64_t columns) {
    return cairn_runs_in_lanes(op) ? CAIRN_CHANNEL_BLOCK
                                   : cairn_min(columns, cairn_convolution_sizes_of(op).outputs);
}

/* A depthwise op's forward pass takes many blocks at once where they lie together, so that it reads
 * memory in order. */
static inline int64_t cairn_depthwise_columns(const cairn_op *op, int64_t columns) {
    enum { MOST_COLUMNS = 256 };
    if (cairn_op_tensor(op, CAIRN_MATMUL_A)->strides[CAIRN_CHANNEL_AXIS] != 1)
        return CAIRN_CHANNEL_BLOCK;
    return cairn_round_up(cairn_ceil_div(columns, cairn_ceil_div(columns, MOST_COLUMNS)),
                          CAIRN_CHANNEL_BLOCK);
}

/* Ranges of output channels are cut at multiples of this. */
static inline int64_t cairn_column_unit(const cairn_op *op) {
    return cairn_runs_in_lanes(op) || cairn_convolution_sizes_of(op).groups > 1
               ? cairn_slab_columns(op, INT64_MAX)
               : cairn_strip_columns();
}

/* About how long one core takes for so many products. */
static inline double cairn_product_nanoseconds(double products) {
    return products * 0.35 / cairn_cpu_isa->lanes;
}

#endif
