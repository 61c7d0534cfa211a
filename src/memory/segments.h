/* The segments that the allocator has taken from the system. All of this needs the memory lock. */
#ifndef CAIRN_MEMORY_SEGMENTS_H
#define CAIRN_MEMORY_SEGMENTS_H

#include "base/heap.h"

/* Maps one, and adds it to the heap. False if there is no memory. */
bool cairn_segment_add(cairn_heap *heap, size_t size, bool is_pinned);

/* Takes the block that cairn_heap_remove_idle gave. Unmapping frees it, and needs no lock. */
void cairn_segment_remove(const cairn_block *whole, bool is_pinned);
void cairn_segment_unmap(cairn_block *whole);

#endif
