/* The allocator's statistics and limit, and the one lock over them and all pools. */
#ifndef CAIRN_MEMORY_GAUGES_H
#define CAIRN_MEMORY_GAUGES_H

#include "cairn/memory.h"

void cairn_memory_lock(void);
void cairn_memory_unlock(void);

/* These need the lock. */
void cairn_gauge_add(cairn_gauge_kind kind, int64_t change);
size_t cairn_gauge_current(cairn_gauge_kind kind);

/* The most bytes ever active, which resetting the peaks leaves alone. */
size_t cairn_most_active_bytes(void);

#endif
