/* Users' own memory pools, and the allocator's state in detail, for the PyTorch adapter. This
 * header is not installed, and anything in it may change. */
#ifndef CAIRN_PRIVATE_MEMORY_H
#define CAIRN_PRIVATE_MEMORY_H

#include "cairn/memory.h"

CAIRN_BEGIN_DECLS

/* Buffers that come from one share no segment with any others. Safe from any thread. */
typedef struct cairn_user_pool cairn_user_pool;

/* `number` comes from cairn_graph_new_pool, and only labels the pool's blocks. */
CAIRN_API cairn_status cairn_user_pool_create(uint64_t number, cairn_user_pool **out);

/* No thread may still have it selected. Its buffers stay valid, and its idle memory goes back to
 * the system, which may wait for all queued work. Accepts NULL. */
CAIRN_API void cairn_user_pool_destroy(cairn_user_pool *pool);

/* From now on, this thread's cairn_buffer_allocate on the device takes from `pool`, except under
 * capture. NULL selects the streams' own pools again. */
CAIRN_API cairn_status cairn_user_pool_select(int device, cairn_user_pool *pool);

typedef enum cairn_block_state {
    CAIRN_BLOCK_ALLOCATED,
    CAIRN_BLOCK_AWAITED, /* freed, but another stream or a graph still needs it */
    CAIRN_BLOCK_CACHED   /* free, or a kernel's workspace */
} cairn_block_state;

typedef struct cairn_block_info {
    const void *address;
    size_t size, requested_size;
    cairn_block_state state;
    bool starts_segment, is_large;
    int device;
    const cairn_stream *stream; /* whose work its pool serves; NULL for a graph's, or workspace */
    uint64_t pool;              /* the number of a graph's or a user's pool, or 0 */
} cairn_block_info;

/* Every block of reserved device memory, at one instant, with each segment's in the order of their
 * addresses. The caller ends the list with free(). */
CAIRN_API cairn_status cairn_memory_list_blocks(cairn_block_info **out, int *out_count);

/* More gauges of CAIRN_ALL_DEVICES. */
#define CAIRN_PINNED_ALLOCATIONS ((cairn_gauge_kind)(CAIRN_ALLOCATION_FAILURES + 1))
#define CAIRN_PINNED_SEGMENTS ((cairn_gauge_kind)(CAIRN_ALLOCATION_FAILURES + 2))
#define CAIRN_PINNED_RESERVED_BYTES ((cairn_gauge_kind)(CAIRN_ALLOCATION_FAILURES + 3))

/* As cairn_memory_empty_cache, but for pinned memory alone. */
CAIRN_API cairn_status cairn_memory_empty_pinned_cache(void);

CAIRN_END_DECLS
#endif
