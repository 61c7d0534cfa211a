/* The prefetch queue: the visits of all access plans, in the order that they will happen. Each
 * call needs the pager's lock. */
#ifndef CAIRN_MEMORY_PAGER_PREFETCH_QUEUE_H
#define CAIRN_MEMORY_PAGER_PREFETCH_QUEUE_H

#include "memory/pager/page_table.h"

/* The first visit whose part must still be fetched. NULL if there is none, or if prefetch is far
 * enough ahead. */
const cairn_visit *cairn_prefetch_next(void);
void cairn_prefetch_skip(void);

/* Puts the page's visits back in the queue. */
void cairn_prefetch_revisit(const cairn_page *page);

/* Wakes an I/O thread if there is work for one. */
void cairn_prefetch_nudge(void);

#endif
