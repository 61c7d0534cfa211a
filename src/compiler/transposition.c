#include "compiler/transposition.h"

#include "ir/opcode.h"

/* An element's position is a number of three digits. */
typedef enum digit { PIXEL, CHANNEL, BATCH, MIXED } digit;

/* The one digit that a step of this stride changes, until it carries. */
static digit digit_of(int64_t stride, cairn_transposition order) {
    int64_t sample = order.channels * order.pixels;
    if (stride % sample == 0)
        return BATCH;
    if (cairn_abs(stride) < order.pixels)
        return PIXEL;
    return cairn_abs(stride) < sample && stride % order.pixels == 0 ? CHANNEL : MIXED;
}

/* The steps after which the axis carries into the next digit, if they divide it evenly; or 0. */
static int64_t steps_to_carry(int64_t size, int64_t stride, cairn_transposition order) {
    digit own = digit_of(stride, order);
    int64_t span = own == PIXEL ? order.pixels : order.channels * order.pixels;
    if (own > CHANNEL || span % stride != 0)
        return 0;
    int64_t steps = span / cairn_abs(stride);
    return steps < size && size % steps == 0 ? steps : 0;
}

static void split_axis(cairn_op *op, int axis, int64_t inner) {
    cairn_kernel_attributes *kernel = &op->kernel;
    for (int i = 0; i < op->operand_count; i++) {
        cairn_tensor *view = &op->operands[i].tensor;
        int own = axis - (kernel->rank - view->rank);
        if (own < 0)
            continue;
        *view = cairn_view_unsqueezed(view, own);
        if (view->shape[own + 1] == 1)
            continue;
        view->shape[own] = view->shape[own + 1] / inner;
        view->shape[own + 1] = inner;
        view->strides[own] = view->strides[own + 1] * inner;
    }
    for (int moved = kernel->rank++; moved > axis; moved--)
        kernel->shape[moved] = kernel->shape[moved - 1];
    kernel->shape[axis] /= inner;
    kernel->shape[axis + 1] = inner;
    uint32_t from_axis = kernel->reduced >> axis << axis;
    kernel->reduced = (kernel->reduced & ((2U << axis) - 1)) | from_axis << 1;
}

void cairn_split_axes_for(cairn_op *op, int operand, cairn_transposition order) {
    if (!order.channels || !cairn_op_is(op, CAIRN_HAS_PROGRAM))
        return;
    const cairn_kernel_attributes *kernel = &op->kernel;
    for (int axis = kernel->rank - 1; axis >= 0 && kernel->rank < CAIRN_MAX_RANK;) {
        int64_t stride = cairn_broadcast_stride(cairn_op_tensor(op, operand), kernel->rank, axis);
        int64_t inner = steps_to_carry(kernel->shape[axis], stride, order);
        if (inner > 0)
            split_axis(op, axis, inner);
        else
            axis--;
    }
}

bool cairn_transpose_view(cairn_tensor *view, cairn_transposition order) {
    if (!order.channels || cairn_view_count(view) == 0)
        return true;
    const int64_t limits[] = {[PIXEL] = order.pixels, [CHANNEL] = order.channels};
    const int64_t pixel = view->offset % order.pixels;
    const int64_t channel = view->offset / order.pixels % order.channels;
    int64_t least[] = {[PIXEL] = pixel, [CHANNEL] = channel};
    int64_t most[] = {[PIXEL] = pixel, [CHANNEL] = channel};
    cairn_tensor moved = *view;
    moved.offset += pixel * (order.channels - 1) - channel * (order.pixels - 1);
    for (int axis = 0; axis < view->rank; axis++) {
        int64_t stride = view->strides[axis];
        digit own = digit_of(stride, order);
        if (own == MIXED && view->shape[axis] > 1)
            return false;
        if (own > CHANNEL)
            continue;
        int64_t step = own == PIXEL ? stride : stride / order.pixels;
        (step < 0 ? least : most)[own] += (view->shape[axis] - 1) * step;
        if (least[own] < 0 || most[own] >= limits[own])
            return false;
        moved.strides[axis] = own == PIXEL ? step * order.channels : step;
    }
    *view = moved;
    return true;
}
