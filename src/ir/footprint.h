/* The bytes that a view covers, whatever its dtype and the order of its axes. */
#ifndef CAIRN_IR_FOOTPRINT_H
#define CAIRN_IR_FOOTPRINT_H

#include "ir/view.h"

/* A run of bytes from `extent.begin`, repeated along each of the axes. With none, it is solid. */
typedef struct cairn_footprint {
    cairn_extent extent;
    int64_t run;
    int rank;
    int64_t repeats[CAIRN_MAX_RANK], steps[CAIRN_MAX_RANK]; /* the smallest step first */
} cairn_footprint;

cairn_footprint cairn_footprint_of(const cairn_tensor *view);

/* False only if no byte is in both. It can tell slices of one tensor apart, such as two columns.
 * It goes by their buffers' identities, not by addresses. */
bool cairn_views_may_meet(const cairn_tensor *a, const cairn_tensor *b);

/* Whether the view covers every byte of its buffer. */
bool cairn_view_fills_buffer(const cairn_tensor *view);

#endif
