/* The allocator's statistics and limit, and the one lock over them and all pools. */
#ifndef CAIRN_MEMORY_GAUGES_H
#define CAIRN_MEMORY_GAUGES_H

#include "cairn/memory.h"

void cairn_memory_lock(void);
void cairn_memory_unlock(void);

/* These need the lock. What is added to a device counts for CAIRN_ALL_DEVICES too. */
void cairn_gauge_add(int device, cairn_gauge_kind kind, int64_t change);
/* These update the gauges when a tensor's block is handed out, is freed by its owner, and
 * becomes fit for reuse. */
void cairn_count_taken(int device, size_t size);
void cairn_count_freed(int device, size_t size);
void cairn_count_recycled(int device, size_t size);
size_t cairn_gauge_current(int device, cairn_gauge_kind kind);

/* Whether this much more may be reserved, under the device's limit and the one for all. */
bool cairn_may_reserve(int device, size_t size);

/* The most bytes ever active, which resetting the peaks leaves alone. */
size_t cairn_most_active_bytes(void);

#endif
