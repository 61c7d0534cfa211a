/* All access_plans' visits, in order, as the movers see them. Each call needs the lock. */
#ifndef CAIRN_MEMORY_PAGER_PREFETCH_QUEUE_H
#define CAIRN_MEMORY_PAGER_PREFETCH_QUEUE_H

#include "memory/pager/page_table.h"

/* The first visit that is not ready, unless the movers are far enough ahead. */
const cairn_visit *cairn_prefetch_next(void);
void cairn_prefetch_skip(void);

/* Has the movers look at the page's visits again. */
void cairn_prefetch_revisit(const cairn_page *page);

/* Wakes a mover if there is work for one. */
void cairn_prefetch_nudge(void);

#endif
