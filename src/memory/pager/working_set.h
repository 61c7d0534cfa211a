/* A working set: the parts that an op or a tile touches. None of this takes the pager's lock. */
#ifndef CAIRN_MEMORY_PAGER_WORKING_SET_H
#define CAIRN_MEMORY_PAGER_WORKING_SET_H

#include "cairn/host.h"
#include "ir/view.h"
#include "memory/pager/chunk_mask.h"

typedef struct cairn_part_use {
    struct cairn_part *part;
    cairn_access access; /* CAIRN_WRITE alone if the op as a whole overwrites what it touches */
    cairn_chunks chunks; /* that must be loaded; all, unless the set has been narrowed */
} cairn_part_use;

/* Zero is its initial state. If adding runs out of memory, cairn_working_set_settle reports
 * it. */
typedef struct cairn_working_set {
    cairn_part_use *items;
    int64_t count, capacity;
    int64_t pages; /* once it is settled */
    bool has_failed;
} cairn_working_set;

/* Memory that is not paged adds nothing. */
void cairn_working_set_add(cairn_working_set *set, const cairn_tensor *view, cairn_access access);
void cairn_working_set_add_bytes(cairn_working_set *set, const cairn_buffer *buffer,
                                 cairn_extent extent, cairn_access access);
void cairn_working_set_join(cairn_working_set *set, const cairn_working_set *other);

/* Sorts them by address, joins repeats, and counts their pages. More may be added afterwards. */
cairn_status cairn_working_set_settle(cairn_working_set *set);

/* For a settled set that touches the view's buffer only to read the view: keeps to its chunks. */
void cairn_working_set_narrow(cairn_working_set *set, const cairn_tensor *view);

static inline void cairn_working_set_reset(cairn_working_set *set) {
    set->count = set->pages = 0;
    set->has_failed = false;
}

void cairn_working_set_clear(cairn_working_set *set);

/* How many pages a view touches, whether its memory is paged or not. It may count one twice. */
int64_t cairn_view_pages(const cairn_tensor *view);

#endif
