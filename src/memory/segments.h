/* The segments that the allocator has taken from the system. */
#ifndef CAIRN_MEMORY_SEGMENTS_H
#define CAIRN_MEMORY_SEGMENTS_H

#include "base/heap.h"
#include "base/list.h"

/* Maps a segment and adds it to the heap. False if there is no memory. Needs the memory lock. */
bool cairn_segment_add(cairn_heap *heap, size_t size, bool is_pinned);

/* Both take the block that cairn_heap_remove_idle gave. Removing needs the memory lock. Unmapping
 * frees the block, and needs no lock. */
void cairn_segment_remove(const cairn_block *whole, bool is_pinned);
void cairn_segment_unmap(cairn_block *whole);

/* Calls `visit` on each segment of device memory, until one fails. Needs the memory lock. */
cairn_status cairn_segments_visit(cairn_status (*visit)(const cairn_block *lowest, void *context),
                                  void *context);

/* Calls `visit` on each buffer that has device memory, with the memory lock held. */
void cairn_memory_visit_buffers(void (*visit)(struct cairn_buffer *buffer));

/* Fills an empty list with the live buffers of device memory. Each is kept, as by
 * cairn_buffer_keep, and counts as opened, so it is not packed and the pager cannot start. The
 * caller undoes both. */
cairn_status cairn_memory_open_buffers(cairn_list *out);

/* These hand all device memory to the pager, or take it back. No work may be queued or running. */
cairn_status cairn_memory_start_paging(void);
cairn_status cairn_memory_stop_paging_if_idle(void);

#endif
