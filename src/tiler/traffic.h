/* Estimates the pages that tiles will load, so that the tiler can give up on a way of cutting an op
 * that reads the same pages again and again. */
#ifndef CAIRN_TILER_TRAFFIC_H
#define CAIRN_TILER_TRAFFIC_H

#include "base/table.h"
#include "memory/pager/working_set.h"

/* The caller fills in the first two, and zeroes the rest. */
typedef struct cairn_traffic {
    int64_t budget, limit; /* pages: in RAM at once, and loaded in all */
    int64_t loads;
    bool overflows; /* some tile does not fit the budget */

    cairn_table pages; /* each one that has been used */
    struct cairn_use_block *blocks;
    struct cairn_page_use *oldest, *newest;
    int64_t resident;
} cairn_traffic;

/* Counts the next tile, which touches this settled set, and needs `pages` at once. */
cairn_status cairn_traffic_add(cairn_traffic *self, const cairn_working_set *set, int64_t pages);

/* NULL stands for no estimate, and so no limit. */
static inline bool cairn_traffic_is_too_much(const cairn_traffic *self) {
    return self && (self->overflows || self->loads > self->limit);
}

/* The counts stay. */
void cairn_traffic_end(cairn_traffic *self);

#endif
