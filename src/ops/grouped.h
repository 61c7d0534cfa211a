/* What grouped matmuls share, whether their weights are quantised or not. */
#ifndef CAIRN_OPS_GROUPED_H
#define CAIRN_OPS_GROUPED_H

#include "ops/scratch.h"

cairn_status cairn_check_ends_and_output(const cairn_tensor *ends, const cairn_tensor *out);

/* The groups' bounds: 0, followed by the end of each group. */
cairn_status cairn_make_bounds(cairn_stream *stream, cairn_scratch *scratch,
                               const cairn_tensor *ends, cairn_tensor *bounds);

/* Multiplies the group's rows, or with `splits_k` its range of K. Sets the bounds' operand. */
cairn_status cairn_launch_group(cairn_stream *stream, cairn_operand operands[CAIRN_GROUP_OPERANDS],
                                const cairn_tensor *bounds, int64_t group, bool splits_k);

#endif
