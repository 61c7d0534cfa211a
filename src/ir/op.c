#include "ir/op.h"

/* A chunk is the unit that threads share a long row by. It is large enough to hide the cost of
 * joining, and grows so that there are never more than MAX_CHUNKS. */
enum { LANED_CHUNK = 16384, PLAIN_CHUNK = 256, MAX_CHUNKS = 64 };

/* With fewer rows than this side by side, vectors are better filled along the row. */
enum { FEW_ROWS = 8 };

enum { MAX_SHORT_POINTS = 512, MAX_SHORT_STEPS = 8192 };

/* Whether the largest operand is closest to contiguous along a reduced axis. */
static bool rows_are_contiguous(const cairn_op *op) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    const cairn_tensor *largest = NULL;
    int64_t most = -1;
    for (int i = 0; i < op->operand_count; i++) {
        cairn_extent extent =
            cairn_op_has(op, i) ? cairn_view_extent(cairn_op_tensor(op, i)) : (cairn_extent){0, 0};
        if (extent.end - extent.begin > most) {
            most = extent.end - extent.begin;
            largest = cairn_op_tensor(op, i);
        }
    }
    int64_t least = INT64_MAX;
    bool reduced = true;
    for (int axis = 0; largest && axis < kernel->rank; axis++) {
        int64_t stride = cairn_abs(cairn_broadcast_stride(largest, kernel->rank, axis));
        if (stride != 0 && stride <= least) {
            least = stride;
            reduced = kernel->reduced >> axis & 1;
        }
    }
    return reduced;
}

void cairn_op_choose_reduction_order(cairn_op *op, bool ignore_strides) {
    cairn_kernel_attributes *kernel = &op->kernel;
    kernel->order = (cairn_reduction_order){1, PLAIN_CHUNK};
    if (!kernel->reduced)
        return;
    int64_t length = 1;
    int64_t rows = 1;
    for (int axis = 0; axis < kernel->rank; axis++)
        *(kernel->reduced >> axis & 1 ? &length : &rows) *= kernel->shape[axis];
    bool laned = length >= CAIRN_REDUCTION_LANES &&
                 (ignore_strides || rows < FEW_ROWS || rows_are_contiguous(op));
    int64_t unit = laned ? LANED_CHUNK : PLAIN_CHUNK;
    kernel->order.lanes = laned ? CAIRN_REDUCTION_LANES : 1;
    kernel->order.chunk = cairn_round_up(cairn_max(cairn_ceil_div(length, MAX_CHUNKS), 1), unit);
}

static bool is_flat_over(const cairn_tensor *view, const cairn_kernel_attributes *kernel) {
    int64_t stride = 1;
    for (int axis = view->rank - 1; axis >= 0; stride *= view->shape[axis--])
        if (view->shape[axis] != kernel->shape[axis] ||
            (view->strides[axis] != stride && view->shape[axis] != 1))
            return false;
    return true;
}

static bool is_alone_or_in_place(const cairn_op *op, int written) {
    const cairn_tensor *out = cairn_op_tensor(op, written);
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *other = cairn_op_tensor(op, i);
        if (i != written && other->buffer == out->buffer &&
            (other->offset != out->offset || other->dtype != out->dtype ||
             !cairn_same_shape(other, out)))
            return false;
    }
    return true;
}

int64_t cairn_op_short_points(const cairn_op *op) {
    const cairn_kernel_attributes *kernel = &op->kernel;
    if (kernel->reduced || !kernel->program->is_plain)
        return 0;
    int64_t points = cairn_shape_count(kernel->rank, kernel->shape);
    if (points == 0 || points > MAX_SHORT_POINTS ||
        points * kernel->program->length > MAX_SHORT_STEPS)
        return 0;
    for (int i = 0; i < op->operand_count; i++) {
        const cairn_tensor *view = cairn_op_tensor(op, i);
        bool is_written = op->operands[i].access & CAIRN_WRITE;
        bool fits = view->rank == kernel->rank && is_flat_over(view, kernel);
        if (!fits && (is_written || view->rank > kernel->rank || cairn_view_count(view) != 1))
            return 0;
        /* Only the device's buffers are known not to overlap each other. */
        if (!view->buffer || view->buffer->home != CAIRN_HOME_DEVICE ||
            (is_written && !is_alone_or_in_place(op, i)))
            return 0;
    }
    return points;
}
