/* The page table: where each part of each buffer is. pager.h defines pages, frames and parts.
 * Everything here needs the pager's lock, which is never held during a call to a store. */
#ifndef CAIRN_MEMORY_PAGER_PAGE_TABLE_H
#define CAIRN_MEMORY_PAGER_PAGE_TABLE_H

#include <pthread.h>

#include "base/arith.h"
#include "base/list.h"
#include "base/pages.h"
#include "cairn/placement.h"
#include "ir/buffer.h"
#include "memory/origins/origin.h"
#include "memory/pager/chunk_mask.h"
#include "memory/stores/store.h"

enum { CAIRN_NO_TIER = -1, CAIRN_NO_FRAME = -1 };

/* How long paused work waits before it tries a store again. */
enum { CAIRN_RETRY_NS = 200000000 };

#define CAIRN_NO_BUDGET UINT64_MAX

/* A queued task's coming use of a part. */
typedef struct cairn_visit {
    struct cairn_part *part;
    struct cairn_access_plan *access_plan;
    uint64_t time;
    int64_t tile;
    cairn_chunks loads;                  /* none if the part is about to be overwritten */
    struct cairn_visit *earlier, *later; /* of the same page */
} cairn_visit;

typedef struct cairn_page {
    char *address;
    struct cairn_part *parts;
    int frame;                /* its index in the page table's frames */
    int holds, pins;          /* a pin counts as a hold too */
    int resident, hot, dirty; /* parts */
    bool is_busy;             /* a thread is moving its bytes, without the lock */
    bool is_awaited;          /* it was prefetched, and is yet to be used */
    cairn_visit *first_visit, *last_visit;
    uint64_t used_at, gap, gap_at; /* the longest recent time between two uses, and when it ended */
    /* Not 0 if its latest use depended on values, as an expert's does: a fading count of those. */
    float heat;
    uint64_t heated_at;
} cairn_page;

/* Where the bytes of a part that has never been written can be read again. Its runs count from the
 * part's start, are in order, do not overlap, and each has a reference to its origin. */
typedef struct cairn_backing {
    struct cairn_part *part;
    struct cairn_backing *previous, *next; /* among all */
    cairn_run *runs;
    int count;
    cairn_chunks summed; /* those that have been read, and so have a checksum */
} cairn_backing;

/* A part that is not resident, and has neither a copy nor a backing, is blank. It never has both.
 */
typedef struct cairn_part {
    cairn_page *page;
    struct cairn_paged *owner;
    struct cairn_part *previous, *next; /* in the page */
    char *data;
    size_t size;
    cairn_backing *backing;
    cairn_chunks missing; /* from a resident part, which is then clean */
    /* A **bundle** is one copy of a page's many small parts, which would each cost a transfer. It
     * has a record of one part, which is in no page and ends with its extent. */
    struct cairn_paged *bundle; /* NULL unless its copy is in one */
    size_t offset_in_bundle;
    uint64_t *checksums; /* one for each chunk of its backing, or of a copy of its own */
    int copy;            /* the tier that has one, or CAIRN_NO_TIER */
    int opened;          /* how many host calls have it open */
    bool is_resident, is_warm;
    bool is_dirty; /* RAM has bytes that no copy has */
} cairn_part;

/* A buffer's **record**: its parts, and its extents in the stores. A freed buffer's block may
 * have a new owner while its own ops are still queued, so two records may cover the same bytes. The
 * new one stays blank until the old one's ops end. */
typedef struct cairn_paged {
    char *data;
    size_t size;
    int64_t part_count;
    int references; /* its buffer, queued tasks, and threads that are moving a part */
    int holds;      /* of its parts, by ops and host calls */
    int home;       /* the tier outside RAM that it was put in by hand, until it is next used */
    bool is_pinned; /* in its home, or in RAM if it has none */
    bool is_moving;
    bool was_read;    /* from an origin */
    size_t passed_on; /* bytes whose origins have been given to other buffers */
    cairn_store_extent *extents[CAIRN_TIER_COUNT];
    cairn_part parts[]; /* and after them, their checksums */
} cairn_paged;

typedef struct cairn_page_table {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a page, a part or an extent has become free */
    pthread_cond_t work;    /* wakes the I/O threads */
    cairn_registry *registry;
    _Atomic int64_t frame_limit; /* INT64_MAX with no budget */
    _Atomic int64_t pinned_pages;
    cairn_list frames; /* the pages that have one */
    int64_t held_pages, awaited_pages, busy_pages;
    int running; /* holds of running ops, which are worth waiting for */
    uint64_t clock, last_task;
    int64_t retried_at; /* when paused work last tried again; older failures no longer count */
    uint64_t given_up[CAIRN_TIER_COUNT]; /* tasks up to this one do not pause for the tier */
    cairn_store_extent *dead_extents;
    int releasing; /* threads that are releasing dead extents */
    int spill_count;
    cairn_tier spill_to[CAIRN_TIER_COUNT];
    uint64_t extent_bytes[CAIRN_TIER_COUNT]; /* of the buffers that have an extent there */
    cairn_backing *backings;
    uint64_t first_heated_at;
    uint64_t counts[CAIRN_WAITING_NS + 1];
} cairn_page_table;

extern cairn_page_table cairn_pager;

static inline void cairn_page_table_lock(void) {
    pthread_mutex_lock(&cairn_pager.lock);
}

static inline void cairn_page_table_unlock(void) {
    pthread_mutex_unlock(&cairn_pager.lock);
}

static inline void cairn_page_table_wait(void) {
    pthread_cond_wait(&cairn_pager.changed, &cairn_pager.lock);
}

static inline void cairn_page_table_changed(void) {
    pthread_cond_broadcast(&cairn_pager.changed);
}

static inline int64_t cairn_page_number(const char *address) {
    return (int64_t)((uintptr_t)address / CAIRN_HUGE_PAGE);
}

static inline int64_t cairn_offset_in_page(const char *address) {
    return (int64_t)((uintptr_t)address % CAIRN_HUGE_PAGE);
}

/* The chunks that hold a page's bytes [begin, end). */
static inline cairn_chunks cairn_chunks_spanning(int64_t begin, int64_t end) {
    return cairn_chunks_between(begin / CAIRN_CHUNK_BYTES, cairn_ceil_div(end, CAIRN_CHUNK_BYTES));
}

static inline cairn_chunks cairn_chunks_of(const cairn_part *part) {
    const int64_t begin = cairn_offset_in_page(part->data);
    return cairn_chunks_spanning(begin, begin + (int64_t)part->size);
}

/* The tier that it would be loaded from, or CAIRN_NO_TIER. A user's file counts as NVME_MMAP. */
static inline int cairn_part_source(const cairn_part *part) {
    return part->backing ? CAIRN_NVME_MMAP : part->copy;
}

/* Whether any of these chunks must be loaded before it can be used. */
static inline bool cairn_part_lacks(const cairn_part *part, cairn_chunks chunks) {
    return part->is_resident ? (part->missing & chunks) != 0
                             : chunks && cairn_part_source(part) != CAIRN_NO_TIER;
}

static inline bool cairn_part_is_away(const cairn_part *part) {
    return cairn_part_lacks(part, CAIRN_ALL_CHUNKS);
}

/* The record whose extent holds the part's copy. */
static inline cairn_paged *cairn_holder_of_copy(const cairn_part *part) {
    return part->bundle ? part->bundle : part->owner;
}

static inline bool cairn_is_pinned_in_ram(const cairn_paged *record) {
    return record->is_pinned && record->home == CAIRN_NO_TIER;
}

/* The entry for the page at this address, or NULL. With `makes`, a missing one is added, and
 * NULL means that there is no memory. */
cairn_page *cairn_page_at(char *address, bool makes);
void cairn_page_remove(cairn_page *page);

/* Only the thread that marked a page busy may touch its bytes, apart from parts that ops
 * hold. */
void cairn_page_set_busy(cairn_page *page, bool is_busy);
void cairn_page_hold(cairn_page *page, int change);
void cairn_page_set_awaited(cairn_page *page, bool is_awaited);

cairn_status cairn_record_create(cairn_buffer *buffer);
void cairn_record_drop(cairn_paged *record);

/* Pins the record's pages in RAM if `change` is 1, and unpins them if it is -1. */
void cairn_record_pin_pages(cairn_paged *record, int change);

/* These keep the page's counts and the registry in step. A resident part starts hot, clean
 * and whole. One that becomes dirty loses its backing. */
void cairn_part_set_resident(cairn_part *part, bool is_resident);
void cairn_part_set_warm(cairn_part *part, bool is_warm);
void cairn_part_set_dirty(cairn_part *part, bool is_dirty);
void cairn_part_touch(cairn_part *part);

/* Each replaces the part's copy or backing. The record, or the bundle, must have an extent in the
 * tier, unless that is CAIRN_NO_TIER. */
void cairn_part_set_copy(cairn_part *part, int tier);
void cairn_part_set_bundle(cairn_part *part, cairn_paged *bundle, size_t offset);

/* Takes over the runs, which are from malloc, with their references. Failing, it changes nothing.
 */
cairn_status cairn_part_set_backing(cairn_part *part, cairn_run *runs, int count);

/* In the list of all. With no `previous`, it comes first. */
void cairn_backing_insert(cairn_backing *backing, cairn_backing *previous);
void cairn_backing_remove(const cairn_backing *backing);

/* Drops a reference to the record's extent. After the last one, an I/O thread releases it. */
void cairn_store_extent_drop(cairn_paged *record, int tier);

#endif
