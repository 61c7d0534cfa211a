#include "ir/view.h"

#include <inttypes.h>
#include <stdio.h>

cairn_status cairn_check_shape(const char *what, int rank, const int64_t *shape) {
    CAIRN_REQUIRE(rank >= 0 && rank <= CAIRN_MAX_RANK, "%s: the rank should be 0 to %d, not %d",
                  what, CAIRN_MAX_RANK, rank);
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) {
        CAIRN_REQUIRE(shape[axis] >= 0, "%s: the shape %s has a negative size", what,
                      cairn_describe_shape(rank, shape).text);
        CAIRN_REQUIRE(!__builtin_mul_overflow(count, cairn_max(shape[axis], 1), &count) &&
                          count <= CAIRN_MAX_ELEMENTS,
                      "%s: the shape %s has too many elements", what,
                      cairn_describe_shape(rank, shape).text);
    }
    return CAIRN_OK;
}

static bool is_bounded(int64_t value) {
    return value >= -CAIRN_MAX_ELEMENTS && value <= CAIRN_MAX_ELEMENTS;
}

/* The fast path: accepts a valid view whose numbers are too small to overflow. */
static bool is_plainly_sound(const cairn_tensor *view) {
    enum { BITS = 28 };
    if (!view || !cairn_dtype_is_known(view->dtype) || (unsigned)view->rank > CAIRN_MAX_RANK ||
        !view->buffer || (uint64_t)view->offset >> BITS)
        return false;
    uint64_t count = 1;
    uint64_t last = (uint64_t)view->offset;
    for (int axis = 0; axis < view->rank; axis++) {
        uint64_t steps = (uint64_t)view->shape[axis] - 1;
        if ((steps | (uint64_t)view->strides[axis] | count) >> BITS)
            return false;
        count *= steps + 1;
        last += steps * (uint64_t)view->strides[axis];
    }
    uint64_t bytes = (uint64_t)cairn_dtype_bytes(view->dtype);
    return (last + 1) * bytes <= view->buffer->size &&
           ((uintptr_t)view->buffer->data & (bytes - 1)) == 0;
}

static __attribute__((noinline)) cairn_status check_closely(const char *what,
                                                            const cairn_tensor *view) {
    CAIRN_REQUIRE(view, "%s: a tensor is NULL", what);
    CAIRN_REQUIRE(cairn_dtype_is_known(view->dtype), "%s: %d is not a dtype", what,
                  (int)view->dtype);
    CAIRN_TRY(cairn_check_shape(what, view->rank, view->shape));
    CAIRN_REQUIRE(is_bounded(view->offset), "%s: the offset %" PRId64 " is too large", what,
                  view->offset);
    int64_t first = view->offset;
    int64_t last = view->offset;
    bool empty = false;
    for (int axis = 0; axis < view->rank; axis++) {
        int64_t reach = 0;
        empty |= view->shape[axis] == 0;
        CAIRN_REQUIRE(
            is_bounded(view->strides[axis]) &&
                !__builtin_mul_overflow(view->shape[axis] - 1, view->strides[axis], &reach) &&
                is_bounded(reach),
            "%s: the stride %" PRId64 " is too large", what, view->strides[axis]);
        *(reach < 0 ? &first : &last) += reach;
    }
    if (empty)
        return CAIRN_OK;
    CAIRN_REQUIRE(view->buffer, "%s: a tensor has no buffer", what);
    int64_t bytes = cairn_dtype_bytes(view->dtype);
    CAIRN_REQUIRE(first >= 0 && (uint64_t)(last + 1) * (uint64_t)bytes <= view->buffer->size,
                  "%s: a tensor of shape %s reaches elements %" PRId64 " to %" PRId64
                  ", outside its buffer of %zu bytes",
                  what, CAIRN_SHAPE_OF(view), first, last, view->buffer->size);
    CAIRN_REQUIRE(((uintptr_t)view->buffer->data & (uintptr_t)(bytes - 1)) == 0,
                  "%s: a tensor's memory is not aligned for %s", what,
                  cairn_dtype_name(view->dtype));
    return CAIRN_OK;
}

cairn_status cairn_check_view(const char *what, const cairn_tensor *view) {
    return is_plainly_sound(view) ? CAIRN_OK : check_closely(what, view);
}

cairn_status cairn_check_operands(const char *what, const cairn_operand *operands, int count) {
    CAIRN_REQUIRE(count == 0 || (count > 0 && operands), "%s: the operands are missing", what);
    for (int i = 0; i < count; i++) {
        CAIRN_REQUIRE(operands[i].access >= CAIRN_READ && operands[i].access <= CAIRN_READ_WRITE,
                      "%s: %d is not a kind of access", what, (int)operands[i].access);
        CAIRN_TRY(cairn_check_view(what, &operands[i].tensor));
    }
    return CAIRN_OK;
}

cairn_shape_text cairn_describe_shape(int rank, const int64_t *shape) {
    cairn_shape_text out = {"["};
    size_t used = 1;
    for (int axis = 0; axis < rank; axis++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64,
                                 axis ? ", " : "", shape[axis]);
    snprintf(out.text + used, sizeof out.text - used, "]");
    return out;
}

cairn_extent cairn_view_extent(const cairn_tensor *view) {
    int64_t first = view->offset;
    int64_t last = view->offset;
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] == 0)
            return (cairn_extent){0, 0};
        int64_t reach = (view->shape[axis] - 1) * view->strides[axis];
        *(reach < 0 ? &first : &last) += reach;
    }
    int64_t bytes = cairn_dtype_bytes(view->dtype);
    return (cairn_extent){first * bytes, (last + 1) * bytes};
}

bool cairn_view_has_shape(const cairn_tensor *view, int rank, const int64_t *shape) {
    if (view->rank != rank)
        return false;
    for (int axis = 0; axis < rank; axis++)
        if (view->shape[axis] != shape[axis])
            return false;
    return true;
}

bool cairn_view_broadcasts_to(const cairn_tensor *view, int rank, const int64_t *shape) {
    if (view->rank > rank)
        return false;
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] != 1 && view->shape[axis] != shape[axis + rank - view->rank])
            return false;
    return true;
}

static bool repeats(const cairn_tensor *view) {
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] > 1 && view->strides[axis] == 0)
            return cairn_view_count(view) > 0;
    return false;
}

cairn_status cairn_check_writable(const char *what, const cairn_tensor *view) {
    CAIRN_REQUIRE(!view || !repeats(view),
                  "%s: an output has a stride of 0, so its elements share memory", what);
    return CAIRN_OK;
}

bool cairn_views_may_overlap(const cairn_tensor *a, const cairn_tensor *b) {
    if (!a->buffer || !b->buffer)
        return false;
    /* The caller may lend the same memory twice, so addresses decide, not identities. */
    intptr_t gap = (intptr_t)b->buffer->data - (intptr_t)a->buffer->data;
    if (gap >= (intptr_t)a->buffer->size || -gap >= (intptr_t)b->buffer->size)
        return false;
    cairn_extent first = cairn_view_extent(a);
    cairn_extent second = cairn_view_extent(b);
    return cairn_max(first.begin, second.begin + gap) < cairn_min(first.end, second.end + gap);
}

bool cairn_views_coincide(const cairn_tensor *a, const cairn_tensor *b) {
    if (a->dtype != b->dtype || cairn_view_data(a) != cairn_view_data(b))
        return false;
    int rank = (int)cairn_max(a->rank, b->rank);
    for (int axis = 0; axis < rank; axis++)
        if (cairn_broadcast_stride(a, rank, axis) != cairn_broadcast_stride(b, rank, axis))
            return false;
    return true;
}

bool cairn_broadcast_with(cairn_tensor *shape, const cairn_tensor *view) {
    int extra = view->rank - shape->rank;
    if (extra > 0) {
        for (int axis = view->rank - 1; axis >= 0; axis--)
            shape->shape[axis] = axis >= extra ? shape->shape[axis - extra] : 1;
        shape->rank = view->rank;
    }
    for (int axis = 0; axis < view->rank; axis++) {
        int64_t *size = &shape->shape[axis + shape->rank - view->rank];
        if (*size == 1)
            *size = view->shape[axis];
        else if (view->shape[axis] != 1 && view->shape[axis] != *size)
            return false;
    }
    return true;
}

cairn_tensor cairn_view_dense(cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor view = {.dtype = dtype, .rank = rank};
    for (int axis = 0; axis < rank; axis++)
        view.shape[axis] = shape[axis];
    cairn_set_dense_strides(&view);
    return view;
}

cairn_tensor cairn_view_unsqueezed(const cairn_tensor *view, int axis) {
    cairn_tensor out = *view;
    for (int moved = out.rank++; moved > axis; moved--) {
        out.shape[moved] = out.shape[moved - 1];
        out.strides[moved] = out.strides[moved - 1];
    }
    out.shape[axis] = 1;
    out.strides[axis] = 0;
    return out;
}
