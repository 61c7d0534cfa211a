/* What grouped matmuls share, whether their weights are quantised or not. */
#ifndef CAIRN_OPS_GROUPED_H
#define CAIRN_OPS_GROUPED_H

#include "ops/scratch.h"

/* One group's matrix in a tensor of three axes. */
static inline cairn_tensor cairn_matrix_of_group(const cairn_tensor *all, int64_t group) {
    return (cairn_tensor){
        all->buffer, all->offset + group * all->strides[0], all->dtype,
        2,           {all->shape[1], all->shape[2]},        {all->strides[1], all->strides[2]}};
}

cairn_status cairn_check_ends_and_output(const cairn_tensor *ends, const cairn_tensor *out);

/* The groups' bounds: 0, followed by the end of each group. */
cairn_status cairn_make_bounds(cairn_stream *stream, cairn_scratch *scratch,
                               const cairn_tensor *ends, cairn_tensor *bounds);

/* Multiplies the group's rows, or with `splits_k` its range of K. Sets the bounds' operand. */
cairn_status cairn_launch_group(cairn_stream *stream, cairn_operand operands[CAIRN_GROUP_OPERANDS],
                                const cairn_tensor *bounds, int64_t group, bool splits_k);

#endif
