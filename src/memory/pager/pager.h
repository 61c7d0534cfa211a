/* The pager, as the allocator and the streams see it. Safe from any thread.
 *
 * Device memory is cut into huge **pages**. A page either has a **frame** of RAM or faults, and the
 * budget bounds the frames. A buffer's bytes within one page are a **part**. Each part moves by
 * itself, so buffers that share a page may lie in different tiers. */
#ifndef CAIRN_MEMORY_PAGER_PAGER_H
#define CAIRN_MEMORY_PAGER_PAGER_H

#include "base/list.h"
#include "base/pages.h"
#include "cairn/host.h"
#include "ir/buffer.h"
#include "memory/pager/budget.h"

/* Changes only while no work is queued, and the allocator and every queue are locked. */
extern atomic_bool cairn_paging;

static inline bool cairn_pager_is_on(void) {
    return atomic_load_explicit(&cairn_paging, memory_order_relaxed);
}

/* Work that is queued by now no longer pauses for these tiers, each a bit: it fails instead. */
void cairn_pager_give_up(unsigned tiers);

/* A new buffer has no contents, and takes no frame. After detaching, its record lasts until its
 * queued work has run. */
cairn_status cairn_pager_attach(cairn_buffer *buffer);
void cairn_pager_detach(cairn_buffer *buffer);

/* For a segment that no buffer lies in, before it is unmapped. */
void cairn_pager_forget(char *data, size_t size);

/* A segment of device memory, with the buffers in it. */
typedef struct cairn_paged_segment {
    char *data;
    size_t size;
    cairn_list buffers;
} cairn_paged_segment;

/* Both take all segments of device memory. Starting is all or nothing. Stopping happens only if
 * all is in RAM, with no budget and nothing placed by hand. */
cairn_status cairn_pager_start(const cairn_list *segments);
cairn_status cairn_pager_stop_if_idle(const cairn_list *segments);

/* Opening keeps a host call's operands in RAM until they are closed. Closing ignores what is not
 * open. */
cairn_status cairn_pager_open(const cairn_operand *operands, int count);
void cairn_pager_close(const cairn_operand *operands, int count);

#endif
