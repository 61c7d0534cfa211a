/* The parts that a piece of work touches. None of this takes the pager's lock. */
#ifndef CAIRN_PLACEMENT_NEEDS_H
#define CAIRN_PLACEMENT_NEEDS_H

#include "cairn/host.h"
#include "ir/view.h"

typedef struct cairn_need {
    struct cairn_part *part;
    cairn_access access; /* CAIRN_WRITE alone if the op as a whole overwrites what it touches */
} cairn_need;

/* Zero is its initial state. Running out of memory shows when it is settled. */
typedef struct cairn_needs {
    cairn_need *items;
    int64_t count, capacity;
    int64_t pages; /* once it is settled */
    bool has_failed;
} cairn_needs;

/* Memory that is not paged adds nothing. */
void cairn_needs_add(cairn_needs *needs, const cairn_tensor *view, cairn_access access);
void cairn_needs_add_bytes(cairn_needs *needs, const cairn_buffer *buffer, cairn_extent extent,
                           cairn_access access);

/* Sorts them by address, joins repeats, and counts their pages. More may be added afterwards. */
cairn_status cairn_needs_settle(cairn_needs *needs);

static inline void cairn_needs_reset(cairn_needs *needs) {
    needs->count = needs->pages = 0;
    needs->has_failed = false;
}

void cairn_needs_clear(cairn_needs *needs);

/* How many pages a view touches, whether its memory is paged or not. It may count one twice. */
int64_t cairn_view_pages(const cairn_tensor *view);

#endif
