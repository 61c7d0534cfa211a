/* The caching allocator. Everything here is safe from any thread.
 *
 * A pool serves work that runs in one order. So a freed block can be handed out again at once:
 * whatever is queued for its new owner runs after whatever is queued for its old one. */
#ifndef CAIRN_MEMORY_ALLOCATOR_H
#define CAIRN_MEMORY_ALLOCATOR_H

#include "base/heap.h"
#include "cairn/private_memory.h"
#include "ir/buffer.h"
#include "ir/timeline.h"

/* Blocks up to this size have segments of their own, so that they never keep a large one
 * alive. */
#define CAIRN_SMALL_BLOCK ((size_t)1 << 20)

typedef struct cairn_pool cairn_pool;

typedef enum cairn_pool_kind {
    CAIRN_POOL_TENSORS,
    CAIRN_POOL_WORKSPACE, /* counts as reserved, but not as allocated */
    CAIRN_POOL_PINNED
} cairn_pool_kind;

cairn_status cairn_pool_create(int device, cairn_pool_kind kind, cairn_pool **out);

/* A pool of tensors, of which a program may have thousands. Its small blocks lie in slabs, which it
 * takes from segments that all such pools share. */
cairn_status cairn_pool_create_for_graphs(int device, cairn_pool **out);

/* What cairn_block_describe says of the pool's blocks. Call it before the pool has any. */
void cairn_pool_label(cairn_pool *pool, const cairn_stream *stream, uint64_t number);

/* All but `starts_segment`. Needs the memory lock. */
cairn_block_info cairn_block_describe(const cairn_block *block);

/* Gives the pool's idle segments back to the system, which may wait for all queued work. */
void cairn_pool_trim(cairn_pool *pool);

/* The same, for a pool that nothing more is taken from. It is freed once its last block is. */
void cairn_pool_abandon(cairn_pool *pool);

/* To make room, this may wait for all queued work. A thread that is running such work passes false,
 * and the memory that it displaces is then unmapped by a later caller who may wait. */
cairn_status cairn_pool_take(cairn_pool *pool, size_t size, bool may_wait, cairn_block **out);
void cairn_pool_give_back(cairn_block *block);

cairn_status cairn_pool_allocate(cairn_pool *pool, size_t size, cairn_buffer **out);

/* The same, for a thread that is running queued work. */
cairn_status cairn_pool_allocate_at_once(cairn_pool *pool, size_t size, cairn_buffer **out);

/* For buffers that will be freed together, such as a model's weights. Reserving their total, with
 * each rounded up to CAIRN_BLOCK_UNIT, lets them lie end to end. Allocated one by one, they would
 * leave a gap in each segment. If reserving gives false, allocate them in the usual way. */
bool cairn_pool_reserve(cairn_pool *pool, size_t total);
cairn_status cairn_pool_allocate_reserved(cairn_pool *pool, size_t size, cairn_buffer **out);

/* Keeps the buffer and its block alive past cairn_buffer_free. False if the block is already
 * gone. All work that uses a kept buffer must have ended before cairn_buffer_let_go. */
bool cairn_buffer_keep(cairn_buffer *buffer);
void cairn_buffer_let_go(cairn_buffer *buffer);

/* Notes that `timeline` uses the buffer: once freed, its block is not reused until the work
 * queued there by then has run. A buffer that comes from `own_pool` needs no such wait. */
cairn_status cairn_buffer_note_use(cairn_buffer *buffer, const cairn_pool *own_pool,
                                   cairn_timeline *timeline);

#endif
