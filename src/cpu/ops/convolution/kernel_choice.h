/* Which of the CPU's kernels runs a convolution's method. */
#ifndef CAIRN_CPU_OPS_CONVOLUTION_KERNEL_CHOICE_H
#define CAIRN_CPU_OPS_CONVOLUTION_KERNEL_CHOICE_H

#include "cpu/simd/convolution/kernels.h"
#include "ir/convolution.h"

/* Whether the depthwise kernel does, with an output channel in each lane. It also takes groups that
 * are too narrow for a GEMM's vectors, and gives them a GEMM's bits. */
static inline bool cairn_runs_in_lanes(const cairn_op *op) {
    if (op->convolution.method != CAIRN_IMPLICIT_GEMM || op->opcode != CAIRN_OP_CONVOLUTION)
        return op->convolution.method == CAIRN_DEPTHWISE;
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    return sizes.groups > 1 && sizes.inputs == sizes.outputs &&
           cairn_cpu_isa->lanes % (2 * sizes.inputs) == 0 &&
           sizes.inputs * sizes.taps <= CAIRN_PACKED_K_BLOCK;
}

/* Whether that kernel can read the input itself, which must then be like a staged image. */
static inline bool cairn_lanes_read_in_place(const cairn_op *op) {
    const cairn_tensor *input = cairn_op_tensor(op, CAIRN_MATMUL_A);
    const int64_t channels = input->shape[CAIRN_CHANNEL_AXIS];
    return op->convolution.method == CAIRN_DEPTHWISE && input->dtype == CAIRN_FLOAT32 &&
           input->strides[CAIRN_CHANNEL_AXIS] == 1 && channels >= CAIRN_CHANNEL_BLOCK &&
           input->strides[CAIRN_CHANNEL_AXIS - 1] == channels;
}

/* Whether this CPU multiplies two neighbouring channels of such a group at once. */
static inline bool cairn_may_pair_channels(cairn_dtype dtype, int64_t inputs) {
    return dtype == CAIRN_BFLOAT16 && inputs % 2 == 0 && inputs >= CAIRN_CHANNEL_BLOCK &&
           cairn_microkernel_for(CAIRN_FACTORS_BFLOAT16);
}

/* The dtype in which the patches are multiplied. Pairs must be neighbours along K. */
static inline cairn_dtype cairn_patch_dtype(const cairn_op *op) {
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    bool has_pairs =
        op->opcode == CAIRN_OP_CONVOLUTION &&
        (sizes.taps == 1 || !op->convolution.taps_are_inner) &&
        cairn_may_pair_channels(cairn_op_tensor(op, CAIRN_MATMUL_B)->dtype, sizes.inputs);
    return has_pairs ? CAIRN_BFLOAT16 : CAIRN_FLOAT32;
}

#endif
