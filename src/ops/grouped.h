/* What grouped matmuls share, whether their weights are quantised or not. */
#ifndef CAIRN_OPS_GROUPED_H
#define CAIRN_OPS_GROUPED_H

#include "ir/groups.h"
#include "ops/scratch.h"

/* The largest models have a few hundred experts. */
enum { CAIRN_MAX_GROUPS = 1 << 16 };

cairn_status cairn_check_ends_and_output(const cairn_tensor *ends, const cairn_tensor *out);

/* The groups' bounds: 0, followed by the end of each group. */
cairn_status cairn_make_bounds(cairn_stream *stream, cairn_scratch *scratch,
                               const cairn_tensor *ends, cairn_tensor *bounds);

#endif
