/* An op's loops: axes with a stride for each operand, innermost first. */
#ifndef CAIRN_CPU_AXES_H
#define CAIRN_CPU_AXES_H

#include "ir/op.h"

typedef struct cairn_axis {
    int64_t size;
    int64_t strides[CAIRN_MAX_KERNEL_OPERANDS];
} cairn_axis;

/* Merges neighbouring axes that are contiguous with each other in every operand, keeping the order
 * of points. It leaves at least one axis, so `axes` must hold one. Returns how many are left. */
static inline int cairn_join_axes(cairn_axis *axes, int count, int operands) {
    if (count == 0) {
        axes[0].size = 1;
        for (int i = 0; i < operands; i++)
            axes[0].strides[i] = 0;
        return 1;
    }
    int last = 0;
    for (int next = 1; next < count; next++) {
        bool joins = true;
        for (int i = 0; i < operands; i++)
            joins &= axes[next].strides[i] == axes[last].strides[i] * axes[last].size;
        if (joins)
            axes[last].size *= axes[next].size;
        else if (++last != next)
            axes[last] = axes[next];
    }
    return last + 1;
}

/* The offset of the point numbered `position`, and in *run how many points from it on lie along the
 * innermost axis. */
static inline int64_t cairn_locate(const cairn_axis *axes, int count, int operand, int64_t position,
                                   int64_t *run) {
    int64_t offset = 0;
    *run = axes[0].size - (count == 1 ? position : position % axes[0].size);
    for (int axis = 0; axis < count - 1; axis++) {
        offset += position % axes[axis].size * axes[axis].strides[operand];
        position /= axes[axis].size;
    }
    return offset + position * axes[count - 1].strides[operand];
}

/* The offset of the item numbered `position` in a row-major batch, the first `batch_rank` axes of
 * `whole`, within a view that broadcasts to it. */
static inline int64_t cairn_batch_offset(const cairn_tensor *view, const cairn_tensor *whole,
                                         int batch_rank, int64_t position) {
    int64_t offset = 0;
    for (int axis = batch_rank - 1; axis >= 0 && position > 0; axis--) {
        offset += position % whole->shape[axis] * cairn_broadcast_stride(view, whole->rank, axis);
        position /= whole->shape[axis];
    }
    return offset;
}

#endif
