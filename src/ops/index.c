/* The two ways of indexing, as gather and scatter ops. */
#include "cairn/index.h"
#include "ops/index_op.h"
#include "ops/launch.h"
#include "ops/wide_sums.h"

static cairn_status launch(cairn_stream *stream, cairn_op *op) {
    if (cairn_needs_wide_sums(op))
        return cairn_launch_wide_sums(stream, op);
    return cairn_launch(stream, op, NULL);
}

cairn_status cairn_take(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *input,
                        int axis, const cairn_tensor *indices, int count, unsigned flags) {
    cairn_index_op self;
    CAIRN_TRY(cairn_index_op_begin(&self, "take", CAIRN_OP_GATHER, input, out, axis, flags));
    CAIRN_TRY(cairn_index_op_pick_slices(&self, indices, count));
    return launch(stream, &self.op);
}

cairn_status cairn_put(cairn_stream *stream, const cairn_tensor *target, const cairn_tensor *values,
                       int axis, const cairn_tensor *indices, int count, unsigned flags) {
    cairn_index_op self;
    CAIRN_TRY(cairn_index_op_begin(&self, "put", CAIRN_OP_SCATTER, target, values, axis, flags));
    CAIRN_TRY(cairn_index_op_pick_slices(&self, indices, count));
    return launch(stream, &self.op);
}

cairn_status cairn_gather(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *input,
                          int axis, const cairn_tensor *index, unsigned flags) {
    cairn_index_op self;
    CAIRN_TRY(cairn_index_op_begin(&self, "gather", CAIRN_OP_GATHER, input, out, axis, flags));
    CAIRN_TRY(cairn_index_op_pick_elements(&self, index));
    return launch(stream, &self.op);
}

cairn_status cairn_scatter(cairn_stream *stream, const cairn_tensor *target,
                           const cairn_tensor *values, int axis, const cairn_tensor *index,
                           unsigned flags) {
    cairn_index_op self;
    CAIRN_TRY(
        cairn_index_op_begin(&self, "scatter", CAIRN_OP_SCATTER, target, values, axis, flags));
    CAIRN_TRY(cairn_index_op_pick_elements(&self, index));
    return launch(stream, &self.op);
}
