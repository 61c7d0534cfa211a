#include "memory/allocator.h"

#include <stdlib.h>

#include "base/asan.h"
#include "base/process.h"
#include "cairn/private_profile.h"
#include "memory/gauges.h"
#include "memory/pager/pager.h"
#include "memory/segments.h"
#include "sanitizer/sanitizer.h"

#define MIB ((size_t)1 << 20)

/* Larger blocks share segments of at least this size, which keeps rounding waste low. Pages that
 * are never touched cost nothing. */
#define SHARED_SEGMENT (20 * MIB)
/* Shapes that keep growing leave idle segments behind. They go back to the system once the cache
 * passes twice the most ever in use, plus this. */
#define CACHE_SLACK (256 * MIB)
/* A graph's pool takes its small blocks from slabs, whose sizes are multiples of this. Blocks up
 * to this size have slabs of their own, so that they never keep a larger slab alive. */
#define SLAB_UNIT ((size_t)16 << 10)
#define MAX_REQUEST ((size_t)1 << 60)

struct cairn_pool {
    cairn_heap tiny, small, large; /* only a graph's pool uses `tiny` */
    cairn_pool *slab_source;       /* NULL unless it is a graph's */
    cairn_pool_kind kind;
    int device;
    size_t size; /* of its segments and slabs */
    bool is_abandoned;
    const cairn_stream *stream; /* this and the number are only its label */
    uint64_t number;
    cairn_pool *next;
};

/* Another queue's use of a block. Once freed, the block is not reused until that work has
 * run. */
typedef struct cairn_use {
    cairn_timeline *timeline;
    uint64_t ticket;
    struct cairn_use *next;
} cairn_use;

/* All under the memory lock. */
static cairn_pool *pools;
static cairn_pool pinned_pool = {.small.owner = &pinned_pool,
                                 .large.owner = &pinned_pool,
                                 .kind = CAIRN_POOL_PINNED,
                                 .device = CAIRN_ALL_DEVICES};
static cairn_pool *slab_sources[CAIRN_MAX_DEVICES]; /* each serves all of a device's graphs */
static cairn_block *waiting; /* freed blocks with uses that may not have ended */
static cairn_block *retired; /* segments that have left their pools, but are not yet unmapped */

static cairn_pool *pool_of(const cairn_block *block) {
    return block->heap->owner;
}

static cairn_status add_pool(int device, cairn_pool_kind kind, cairn_pool **out) {
    cairn_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return CAIRN_NO_HEAP("a memory pool");
    pool->kind = kind;
    pool->device = device;
    pool->tiny.owner = pool->small.owner = pool->large.owner = pool;
    pool->next = pools;
    *out = pools = pool;
    return CAIRN_OK;
}

cairn_status cairn_pool_create(int device, cairn_pool_kind kind, cairn_pool **out) {
    cairn_memory_lock();
    cairn_status status = add_pool(device, kind, out);
    cairn_memory_unlock();
    return status;
}

cairn_status cairn_pool_create_for_graphs(int device, cairn_pool **out) {
    cairn_memory_lock();
    cairn_pool **source = &slab_sources[device];
    cairn_status status = *source ? CAIRN_OK : add_pool(device, CAIRN_POOL_WORKSPACE, source);
    if (status == CAIRN_OK)
        status = add_pool(device, CAIRN_POOL_TENSORS, out);
    if (status == CAIRN_OK)
        (*out)->slab_source = *source;
    cairn_memory_unlock();
    return status;
}

void cairn_pool_label(cairn_pool *pool, const cairn_stream *stream, uint64_t number) {
    pool->stream = stream;
    pool->number = number;
}

cairn_block_info cairn_block_describe(const cairn_block *block) {
    const cairn_pool *pool = pool_of(block);
    cairn_block_state state = CAIRN_BLOCK_CACHED;
    if (!block->is_free && pool->kind == CAIRN_POOL_TENSORS)
        state =
            block->buffer && !block->buffer->is_freed ? CAIRN_BLOCK_ALLOCATED : CAIRN_BLOCK_AWAITED;
    return (cairn_block_info){.address = block->data,
                              .size = block->size,
                              .requested_size = block->buffer ? block->buffer->size : 0,
                              .state = state,
                              .is_large = block->heap == &pool->large,
                              .device = pool->device,
                              .stream = pool->stream,
                              .pool = pool->number};
}

static void count_live(const cairn_block *block, bool is_live) {
    const cairn_pool *pool = pool_of(block);
    if (pool->kind == CAIRN_POOL_PINNED) {
        const int64_t sign = is_live ? 1 : -1;
        cairn_gauge_add(pool->device, CAIRN_PINNED_BYTES, sign * (int64_t)block->size);
        cairn_gauge_add(pool->device, CAIRN_PINNED_ALLOCATIONS, sign);
    }
    if (pool->kind == CAIRN_POOL_TENSORS)
        (is_live ? cairn_count_taken : cairn_count_freed)(pool->device, block->size);
}

static void count_segment(const cairn_pool *pool, size_t size, int64_t sign) {
    const bool pinned = pool->kind == CAIRN_POOL_PINNED;
    cairn_gauge_add(pool->device, pinned ? CAIRN_PINNED_RESERVED_BYTES : CAIRN_RESERVED_BYTES,
                    sign * (int64_t)size);
    cairn_gauge_add(pool->device, pinned ? CAIRN_PINNED_SEGMENTS : CAIRN_SEGMENTS, sign);
}

/* Drops the uses that have ended. If none is left, the block goes back to its heap. */
static bool try_recycle(cairn_block *block) {
    while (block->uses && cairn_timeline_reached(block->uses->timeline, block->uses->ticket)) {
        cairn_use *ended = block->uses;
        block->uses = ended->next;
        free(ended);
    }
    if (block->uses)
        return false;
    if (pool_of(block)->kind == CAIRN_POOL_TENSORS)
        cairn_count_recycled(pool_of(block)->device, block->size);
    /* Queued ops may still use a free block, and the pager may be writing it out. */
    if (CAIRN_HAS_ASAN && !cairn_pager_is_on() && cairn_timelines_are_idle())
        cairn_asan_poison(block->data, block->size, true);
    cairn_heap_give_back(block);
    return true;
}

static void recycle_waiting(void) {
    for (cairn_block **link = &waiting; *link;) {
        cairn_block *next = (*link)->next;
        if (try_recycle(*link))
            *link = next;
        else
            link = &(*link)->next;
    }
}

static void retire_idle(cairn_pool *pool) {
    const cairn_block *already = retired;
    cairn_heap_remove_idle(&pool->tiny, &retired);
    cairn_heap_remove_idle(&pool->small, &retired);
    cairn_heap_remove_idle(&pool->large, &retired);
    for (const cairn_block *segment = retired; segment != already; segment = segment->next) {
        pool->size -= segment->size;
        if (segment->outer) {
            segment->outer->inner = NULL;
            continue;
        }
        cairn_segment_remove(segment, pool->kind == CAIRN_POOL_PINNED);
        count_segment(pool, segment->size, -1);
    }
}

static void return_slabs(cairn_block *slabs) {
    cairn_pool *sources[CAIRN_MAX_DEVICES] = {0};
    for (cairn_block *next = NULL; slabs; slabs = next) {
        next = slabs->next;
        sources[pool_of(slabs->outer)->device] = pool_of(slabs->outer);
        cairn_heap_give_back(slabs->outer);
        free(slabs);
    }
    for (int device = 0; device < CAIRN_MAX_DEVICES; device++)
        if (sources[device])
            retire_idle(sources[device]);
}

/* A free block may still be in use by queued ops, so nothing is unmapped, or goes to another pool,
 * until they have run. The lock is let go meanwhile, because the queue's thread may need it. If
 * they are paused, the segments are left for a later call. */
static void unmap_retired(void) {
    for (bool have_run = true; retired && have_run;) {
        cairn_block *segment = retired;
        cairn_block *slabs = NULL;
        retired = NULL;
        cairn_memory_unlock();
        have_run = cairn_timelines_try_wait();
        for (cairn_block *next = NULL; have_run && segment; segment = next) {
            next = segment->next;
            if (segment->outer) {
                segment->next = slabs;
                slabs = segment;
            } else {
                cairn_segment_unmap(segment);
            }
        }
        cairn_memory_lock();
        return_slabs(slabs);
        cairn_block **end = &retired;
        while (*end)
            end = &(*end)->next;
        *end = segment;
    }
}

static void end_abandoned_pools(void) {
    for (cairn_pool **link = &pools; *link;) {
        cairn_pool *pool = *link;
        if (pool->is_abandoned && pool->size == 0) {
            *link = pool->next;
            free(pool);
        } else {
            link = &pool->next;
        }
    }
}

static void release_cache(bool may_wait) {
    if (may_wait && waiting) {
        cairn_memory_unlock();
        cairn_timelines_try_wait();
        cairn_memory_lock();
    }
    recycle_waiting();
    retire_idle(&pinned_pool);
    for (cairn_pool *pool = pools; pool; pool = pool->next)
        retire_idle(pool);
    end_abandoned_pools();
    if (may_wait)
        unmap_retired();
}

/* Tensors that outlive their graph leave idle segments in its pool, which nothing else can use. */
static void trim(cairn_pool *pool, bool abandons) {
    cairn_memory_lock();
    pool->is_abandoned = abandons;
    recycle_waiting();
    for (cairn_pool *other = pools; other; other = other->next)
        if (other == pool || other->is_abandoned)
            retire_idle(other);
    end_abandoned_pools();
    unmap_retired();
    cairn_memory_unlock();
}

void cairn_pool_trim(cairn_pool *pool) {
    trim(pool, false);
}

void cairn_pool_abandon(cairn_pool *pool) {
    trim(pool, true);
}

static bool grow(cairn_pool *pool, cairn_heap *heap, size_t size) {
    bool pinned = pool->kind == CAIRN_POOL_PINNED;
    bool may = pinned ? cairn_gauge_current(pool->device, CAIRN_PINNED_BYTES) + size <=
                            cairn_memory_total()
                      : cairn_may_reserve(pool->device, size);
    if (!may || !cairn_segment_add(heap, size, pinned))
        return false;
    pool->size += size;
    count_segment(pool, size, 1);
    return true;
}

static cairn_block *take_from_new_segment(cairn_pool *pool, cairn_heap *heap, size_t size,
                                          bool may_wait) {
    size_t least = (size_t)cairn_round_up((int64_t)size, CAIRN_HUGE_PAGE);
    /* Under a tight limit, an oversized segment could take memory that another pool needs. */
    bool roomy = heap == &pool->large && pool->kind == CAIRN_POOL_TENSORS &&
                 least < SHARED_SEGMENT / 2 && cairn_may_reserve(pool->device, 8 * SHARED_SEGMENT);
    /* A small graph would leave most of such a segment empty. */
    roomy &= !pool->slab_source || pool->size >= SHARED_SEGMENT / 2;
    /* A queue uses one workspace at a time, so those that have proved too small are of no use. */
    if (may_wait && pool->kind == CAIRN_POOL_WORKSPACE && heap == &pool->large) {
        retire_idle(pool);
        unmap_retired();
    }
    if (may_wait && (retired || cairn_gauge_current(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES) >
                                    2 * cairn_most_active_bytes() + CACHE_SLACK))
        release_cache(true);
    if (grow(pool, heap, roomy ? SHARED_SEGMENT : least))
        return cairn_heap_take(heap, size);
    cairn_gauge_add(pool->device, CAIRN_ALLOCATION_RETRIES, 1);
    release_cache(may_wait);
    cairn_block *block = cairn_heap_take(heap, size);
    return block || !grow(pool, heap, least) ? block : cairn_heap_take(heap, size);
}

static cairn_block *take_from_new_slab(cairn_pool *pool, cairn_heap *heap, size_t size,
                                       bool may_wait) {
    cairn_pool *source = pool->slab_source;
    size_t slab_size = (size_t)cairn_round_up((int64_t)size, SLAB_UNIT);
    cairn_block *slab = cairn_heap_take(&source->small, slab_size);
    if (!slab)
        slab = take_from_new_segment(source, &source->small, slab_size, may_wait);
    if (slab && (slab->inner = cairn_heap_add_segment(heap, slab->data, slab->size)) != NULL) {
        slab->inner->outer = slab;
        pool->size += slab->size;
    } else if (slab) {
        cairn_heap_give_back(slab);
    }
    return cairn_heap_take(heap, size);
}

static cairn_heap *heap_for(cairn_pool *pool, size_t size) {
    if (size > CAIRN_SMALL_BLOCK)
        return &pool->large;
    return pool->slab_source && size <= SLAB_UNIT ? &pool->tiny : &pool->small;
}

static cairn_status fail_to_allocate(int device, size_t size) {
    cairn_gauge_add(device, CAIRN_ALLOCATION_FAILURES, 1);
    return CAIRN_FAIL(CAIRN_OUT_OF_MEMORY,
                      "NPU out of memory. Tried to allocate %.2f MiB with %.2f MiB allocated, "
                      "%.2f MiB reserved and a limit of %.2f MiB",
                      (double)size / MIB,
                      (double)cairn_gauge_current(device, CAIRN_ALLOCATED_BYTES) / MIB,
                      (double)cairn_gauge_current(device, CAIRN_RESERVED_BYTES) / MIB,
                      (double)cairn_memory_limit(device) / MIB);
}

static cairn_status take_locked(cairn_heap *heap, size_t size, bool may_wait, cairn_block **out) {
    cairn_pool *pool = heap->owner;
    if (size > MAX_REQUEST)
        return fail_to_allocate(pool->device, size);
    const size_t asked = size;
    size = (size_t)cairn_round_up((int64_t)size, CAIRN_BLOCK_UNIT);
    /* The newest waiting block is the last to become free, so a long list is rarely walked. */
    if (waiting && cairn_timeline_reached(waiting->uses->timeline, waiting->uses->ticket))
        recycle_waiting();
    cairn_block *block = cairn_heap_take(heap, size);
    if (!block && waiting) {
        recycle_waiting();
        block = cairn_heap_take(heap, size);
    }
    if (!block)
        block = pool->slab_source && heap != &pool->large
                    ? take_from_new_slab(pool, heap, size, may_wait)
                    : take_from_new_segment(pool, heap, size, may_wait);
    if (!block)
        return fail_to_allocate(pool->device, size);
    count_live(block, true);
    cairn_asan_poison(block->data, asked, false);
    *out = block;
    return CAIRN_OK;
}

cairn_status cairn_pool_take(cairn_pool *pool, size_t size, bool may_wait, cairn_block **out) {
    cairn_memory_lock();
    cairn_status status = take_locked(heap_for(pool, size), size, may_wait, out);
    cairn_memory_unlock();
    return status;
}

static void give_back(cairn_block *block) {
    if (block->buffer && block->buffer->paged)
        cairn_pager_detach(block->buffer);
    block->buffer = NULL;
    for (cairn_use *use = block->uses; use; use = use->next)
        use->ticket = atomic_load(&use->timeline->issued);
    if (!try_recycle(block)) {
        block->next = waiting;
        waiting = block;
    }
}

void cairn_pool_give_back(cairn_block *block) {
    cairn_memory_lock();
    count_live(block, false);
    give_back(block);
    cairn_memory_unlock();
}

static cairn_status give_block(cairn_heap *heap, cairn_buffer *buffer, bool may_wait) {
    CAIRN_TRY(take_locked(heap, buffer->size, may_wait, &buffer->block));
    buffer->data = buffer->block->data;
    buffer->block->buffer = buffer;
    cairn_status status = buffer->home == CAIRN_HOME_DEVICE && cairn_pager_is_on()
                              ? cairn_pager_attach(buffer)
                              : CAIRN_OK;
    if (status != CAIRN_OK) {
        count_live(buffer->block, false);
        give_back(buffer->block);
    }
    return status;
}

static cairn_status allocate(cairn_heap *heap, size_t size, bool may_wait, cairn_buffer **out) {
    CAIRN_TRY(cairn_refuse_forked_child());
    cairn_buffer *buffer = NULL;
    cairn_home home =
        heap->owner->kind == CAIRN_POOL_PINNED ? CAIRN_HOME_PINNED : CAIRN_HOME_DEVICE;
    CAIRN_TRY(cairn_buffer_create(home, size, &buffer));
    cairn_memory_lock();
    cairn_status status = size > 0 ? give_block(heap, buffer, may_wait) : CAIRN_OK;
    cairn_memory_unlock();
    if (status == CAIRN_OK)
        *out = buffer;
    else
        cairn_buffer_drop(buffer);
    return status;
}

cairn_status cairn_pool_allocate(cairn_pool *pool, size_t size, cairn_buffer **out) {
    return allocate(heap_for(pool, size), size, !cairn_in_host_function(), out);
}

cairn_status cairn_pool_allocate_at_once(cairn_pool *pool, size_t size, cairn_buffer **out) {
    return allocate(heap_for(pool, size), size, false, out);
}

/* The pager moves whole pages, so it does better with small blocks kept apart. */
bool cairn_pool_reserve(cairn_pool *pool, size_t total) {
    if (total <= CAIRN_SMALL_BLOCK || total > MAX_REQUEST || cairn_pager_is_on())
        return false;
    cairn_memory_lock();
    cairn_block *block = cairn_heap_take(&pool->large, total);
    if (!block) {
        block = take_from_new_segment(pool, &pool->large, total, !cairn_in_host_function());
        /* Nothing else may ever use the rest of its last page. */
        const size_t lead = block ? (uintptr_t)(block->data + total) % CAIRN_HUGE_PAGE : 0;
        if (lead > 0)
            cairn_page_make_small(block->data + total - lead);
    }
    const bool is_reserved = block != NULL;
    if (is_reserved)
        cairn_heap_give_back(block);
    cairn_memory_unlock();
    return is_reserved;
}

cairn_status cairn_pool_allocate_reserved(cairn_pool *pool, size_t size, cairn_buffer **out) {
    return allocate(&pool->large, size, !cairn_in_host_function(), out);
}

cairn_status cairn_buffer_allocate_pinned(size_t size, cairn_buffer **out) {
    CAIRN_REQUIRE_POINTER(out);
    cairn_watch_for_fork();
    return cairn_pool_allocate(&pinned_pool, size, out);
}

/* Needs the lock, and releases it. Drops one reference to the buffer. */
static void unlock_and_drop(cairn_buffer *buffer, bool was_kept) {
    if (buffer->block && buffer->is_freed && buffer->keeps == 0) {
        if (buffer->block->history)
            cairn_sanitize_free(buffer->block, was_kept);
        give_back(buffer->block);
        buffer->block = NULL;
    }
    cairn_memory_unlock();
    cairn_buffer_drop(buffer);
}

void cairn_buffer_free(cairn_buffer *buffer) {
    if (!buffer || cairn_is_forked_child())
        return;
    cairn_memory_lock();
    if (buffer->block)
        count_live(buffer->block, false);
    buffer->is_freed = true;
    unlock_and_drop(buffer, false);
}

int cairn_buffer_device(const cairn_buffer *buffer) {
    bool has_memory = buffer && buffer->home == CAIRN_HOME_DEVICE && buffer->block;
    return has_memory ? pool_of(buffer->block)->device : -1;
}

bool cairn_buffer_keep(cairn_buffer *buffer) {
    cairn_memory_lock();
    bool kept = !buffer->is_freed || buffer->block;
    if (kept) {
        buffer->keeps++;
        cairn_buffer_hold(buffer);
    }
    cairn_memory_unlock();
    return kept;
}

void cairn_buffer_let_go(cairn_buffer *buffer) {
    cairn_memory_lock();
    buffer->keeps--;
    unlock_and_drop(buffer, true);
}

cairn_status cairn_buffer_note_use(cairn_buffer *buffer, const cairn_pool *own_pool,
                                   cairn_timeline *timeline) {
    cairn_block *block = buffer->block;
    if (!block || pool_of(block) == own_pool)
        return CAIRN_OK;
    cairn_memory_lock();
    cairn_use *use = block->uses;
    while (use && use->timeline != timeline)
        use = use->next;
    if (!use && (use = malloc(sizeof *use)) != NULL) {
        *use = (cairn_use){.timeline = timeline, .next = block->uses};
        block->uses = use;
    }
    cairn_memory_unlock();
    return use ? CAIRN_OK : CAIRN_NO_HEAP("a record of a stream's use");
}

cairn_status cairn_memory_empty_pinned_cache(void) {
    CAIRN_TRY(cairn_check_may_wait());
    CAIRN_TRY(cairn_timelines_await());
    cairn_memory_lock();
    recycle_waiting();
    retire_idle(&pinned_pool);
    unmap_retired();
    cairn_memory_unlock();
    return CAIRN_OK;
}

cairn_status cairn_memory_empty_cache(void) {
    CAIRN_TRY(cairn_check_may_wait());
    CAIRN_TRY(cairn_timelines_await());
    if (cairn_is_sanitizing())
        cairn_order_host_after_device(CAIRN_ALL_DEVICES);
    cairn_memory_lock();
    release_cache(true);
    cairn_memory_unlock();
    return CAIRN_OK;
}
