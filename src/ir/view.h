/* Questions about tensors, and new views of them. All but the checks take checked tensors. */
#ifndef CAIRN_IR_VIEW_H
#define CAIRN_IR_VIEW_H

#include "base/arith.h"
#include "ir/buffer.h"
#include "ir/dtype.h"

/* Bounds every count, stride and offset, so that index arithmetic cannot overflow, even where it
 * multiplies one by a block's size. A process cannot map this many bytes. */
#define CAIRN_MAX_ELEMENTS (INT64_C(1) << 48)

/* The bytes of its buffer between a view's first and last element: [begin, end). */
typedef struct cairn_extent {
    int64_t begin, end;
} cairn_extent;

typedef struct cairn_shape_text {
    char text[CAIRN_MAX_RANK * 22 + 3];
} cairn_shape_text;

/* `what` names the tensor in the message. */
cairn_status cairn_check_shape(const char *what, int rank, const int64_t *shape);

/* Checks everything: the pointer, dtype and shape, and that each element lies in the buffer. */
cairn_status cairn_check_view(const char *what, const cairn_tensor *view);

/* The same for a list that the caller made, and each one's access. */
cairn_status cairn_check_operands(const char *what, const cairn_operand *operands, int count);

cairn_shape_text cairn_describe_shape(int rank, const int64_t *shape);
#define CAIRN_SHAPE_OF(view) (cairn_describe_shape((view)->rank, (view)->shape).text)

static inline int64_t cairn_shape_count(int rank, const int64_t *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= shape[axis];
    return count;
}

static inline int64_t cairn_view_count(const cairn_tensor *view) {
    return cairn_shape_count(view->rank, view->shape);
}

/* The address of the element at index 0 on every axis. Only a view with no elements can start
 * outside its buffer, and it has none. */
static inline char *cairn_view_data(const cairn_tensor *view) {
    if (!view->buffer || !view->buffer->data || (uint64_t)view->offset > view->buffer->size)
        return NULL;
    return view->buffer->data + view->offset * cairn_dtype_bytes(view->dtype);
}

/* The view's stride along `axis` of a shape of `rank` axes to which it broadcasts. */
static inline int64_t cairn_broadcast_stride(const cairn_tensor *view, int rank, int axis) {
    int own = axis - (rank - view->rank);
    return own < 0 || view->shape[own] == 1 ? 0 : view->strides[own];
}

cairn_extent cairn_view_extent(const cairn_tensor *view);
bool cairn_view_has_shape(const cairn_tensor *view, int rank, const int64_t *shape);
bool cairn_view_broadcasts_to(const cairn_tensor *view, int rank, const int64_t *shape);

static inline bool cairn_same_shape(const cairn_tensor *a, const cairn_tensor *b) {
    return cairn_view_has_shape(a, b->rank, b->shape);
}

/* Fails if an axis repeats an element, and lets NULL pass. Each launch checks its own outputs, so
 * this is for an operator that has several launches, and must refuse before the first. */
cairn_status cairn_check_writable(const char *what, const cairn_tensor *view);

/* Whether the extents meet in memory. */
bool cairn_views_may_overlap(const cairn_tensor *a, const cairn_tensor *b);

/* Whether both name the same element at every index, once broadcast against each other. */
bool cairn_views_coincide(const cairn_tensor *a, const cairn_tensor *b);

/* Widens `shape`'s shape to cover `view` too. False if they do not broadcast. */
bool cairn_broadcast_with(cairn_tensor *shape, const cairn_tensor *view);

static inline void cairn_set_dense_strides(cairn_tensor *view) {
    int64_t stride = 1;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        view->strides[axis] = stride;
        stride *= cairn_max(view->shape[axis], 1);
    }
}

/* A row-major view with no buffer. */
cairn_tensor cairn_view_dense(cairn_dtype dtype, int rank, const int64_t *shape);

/* With a new axis of size 1. The view must have room for it. */
cairn_tensor cairn_view_unsqueezed(const cairn_tensor *view, int axis);

#endif
