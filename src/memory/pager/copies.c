#include "memory/pager/copies.h"

#include <stdio.h>
#include <string.h>

#include "base/os.h"
#include "base/spans.h"
#include "memory/pager/chunks.h"
#include "memory/stores/store_table.h"

/* For loads and for stores. */
static struct {
    int count; /* under way */
    int64_t counted_until;
} transfers[2];

static void count_transfers(bool writes, int change) {
    const int64_t now = cairn_os_now_ns();
    if (transfers[writes].count > 0)
        cairn_pager.counts[writes ? CAIRN_STORING_NS : CAIRN_LOADING_NS] +=
            (uint64_t)(now - transfers[writes].counted_until);
    transfers[writes].counted_until = now;
    transfers[writes].count += change;
}

void cairn_transfer_begin(bool writes) {
    count_transfers(writes, 1);
    cairn_page_table_unlock();
}

void cairn_transfer_end(bool writes, uint64_t bytes) {
    cairn_page_table_lock();
    count_transfers(writes, -1);
    cairn_pager.counts[writes ? CAIRN_BYTES_STORED : CAIRN_BYTES_LOADED] += bytes;
}

/* The buffer's offset within an I/O unit. Its extent begins with as much padding, so that both
 * are aligned alike. */
static size_t lead_of(const cairn_paged *record) {
    return (uintptr_t)record->data % CAIRN_IO_UNIT;
}

static cairn_slice slice_of(const cairn_part *part, cairn_chunks chunks, char *data) {
    const cairn_paged *record = part->owner;
    const cairn_extent bytes = cairn_extent_of_chunks(part, chunks);
    return (cairn_slice){part - record->parts,
                         lead_of(record) + (size_t)(part->data - record->data + bytes.begin),
                         (size_t)(bytes.end - bytes.begin), data + bytes.begin};
}

static cairn_status in_tier(cairn_status status, int tier) {
    return status == CAIRN_OK ? status
                              : CAIRN_FAIL(status, "%s: %s", cairn_tier_name((cairn_tier)tier),
                                           cairn_last_error());
}

static void release_extent(cairn_store_extent *extent) {
    cairn_store *store = extent->store;
    cairn_muted muted = cairn_os_mute_write_signals();
    store->kind->release(extent);
    cairn_store_drop(store);
    cairn_os_unmute(&muted);
}

void cairn_release_dead_extents(void) {
    while (cairn_pager.dead_extents || cairn_pager.releasing > 0) {
        cairn_store_extent *extent = cairn_pager.dead_extents;
        if (!extent) {
            cairn_page_table_wait();
            continue;
        }
        cairn_pager.dead_extents = extent->next;
        cairn_pager.releasing++;
        cairn_page_table_unlock();
        release_extent(extent);
        cairn_page_table_lock();
        cairn_pager.releasing--;
        cairn_page_table_changed();
    }
}

bool cairn_may_have_extent(const cairn_paged *record, cairn_tier tier) {
    return !cairn_tier_is_gpu(tier) || record->extents[tier] ||
           cairn_pager.extent_bytes[tier] + record->size <=
               cairn_registry_figures(cairn_pager.registry, tier).budget;
}

cairn_status cairn_store_extent_take(cairn_paged *record, cairn_tier tier) {
    if (record->extents[tier]) {
        record->extents[tier]->users++;
        return CAIRN_OK;
    }
    cairn_release_dead_extents();
    cairn_page_table_unlock();
    cairn_store *store = NULL;
    cairn_store_extent *extent = NULL;
    cairn_status status = cairn_take_store(tier, &store);
    if (status == CAIRN_OK)
        status = store->kind->reserve(store, lead_of(record) + record->size, record->part_count,
                                      &extent);
    if (status != CAIRN_OK)
        cairn_store_drop(store);
    cairn_page_table_lock();
    if (status != CAIRN_OK)
        return in_tier(status, tier);
    *extent = (cairn_store_extent){.store = store};
    if (record->extents[tier]) { /* another thread was quicker */
        extent->next = cairn_pager.dead_extents;
        cairn_pager.dead_extents = extent;
    } else {
        record->extents[tier] = extent;
        cairn_pager.extent_bytes[tier] += record->size;
    }
    record->extents[tier]->users++;
    return CAIRN_OK;
}

cairn_verdict cairn_set_aside(uint64_t id, cairn_tier tier, uint64_t bytes) {
    return cairn_registry_add(cairn_pager.registry, id, tier, bytes, 0, cairn_pager.clock);
}

/* Whether a recent failure of the store stands for this transfer too. Work that cannot write
 * goes past the budget, and must not wait out a time-out for each page. Work that cannot read
 * pauses, so it trusts only a fresh failure. */
static bool is_known_to_fail(const cairn_outage *outage, int tier, bool writes, uint64_t task) {
    return task <= outage->last_task && outage->failed_at > cairn_pager.retried_at &&
           (writes || task <= cairn_pager.given_up[tier] ||
            cairn_os_now_ns() - outage->failed_at < CAIRN_RETRY_NS);
}

/* Moves consecutive chunks. A write notes their checksums at once: the part's bytes are either
 * those that the old ones were made from, or its old copy is stale. */
static cairn_status transfer(const cairn_part *part, int tier, cairn_chunks chunks, char *data,
                             bool writes, uint64_t task) {
    cairn_store_extent *extent = part->owner->extents[tier];
    const cairn_slice slice = slice_of(part, chunks, data);
    const cairn_store_kind *kind = extent->store->kind;
    cairn_outage *outage =
        (kind->outages_of ? kind->outages_of(extent, slice.index) : extent->store->outages) +
        writes;
    if (is_known_to_fail(outage, tier, writes, task))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "%s", outage->message);
    cairn_transfer_begin(writes);
    int64_t began = cairn_span_begin();
    cairn_muted muted = cairn_os_mute_write_signals();
    cairn_status status = (writes ? kind->write : kind->read)(extent, slice);
    cairn_os_unmute(&muted);
    if (status == CAIRN_OK && !kind->is_memory) {
        if (writes)
            cairn_note_checksums(part, chunks, data);
        else if (!cairn_checksums_match(part, chunks, data))
            status = CAIRN_FAIL(CAIRN_INVALID_DATA,
                                "the bytes came back damaged: their checksum is wrong");
    }
    if (began) {
        char name[64];
        snprintf(name, sizeof name, writes ? "store to %s" : "load from %s",
                 cairn_tier_name((cairn_tier)tier));
        cairn_span_write(began, CAIRN_TRACK_MOVES, name, slice.size);
    }
    cairn_transfer_end(writes, status == CAIRN_OK ? slice.size : 0);
    status = in_tier(status, tier);
    /* Another of the task's transfers may have failed first, and a retry have been queued since. */
    if (status == CAIRN_SYSTEM_ERROR && !is_known_to_fail(outage, tier, writes, task)) {
        outage->failed_at = cairn_os_now_ns();
        outage->last_task = cairn_pager.last_task;
        snprintf(outage->message, sizeof outage->message, "%s", cairn_last_error());
    }
    return status;
}

cairn_status cairn_read_copy(const cairn_part *part, cairn_chunks chunks, char *data,
                             uint64_t task) {
    while (chunks)
        CAIRN_TRY(transfer(part, part->copy, cairn_take_consecutive(&chunks), data, false, task));
    return CAIRN_OK;
}

cairn_status cairn_write_copy(const cairn_part *part, cairn_tier tier, char *data, uint64_t task) {
    return transfer(part, tier, cairn_chunks_of(part), data, true, task);
}

static cairn_status spill_into(const cairn_part *part, cairn_tier tier, char *data, uint64_t task) {
    const uint64_t id = (uintptr_t)&task; /* any address of this call */
    if (!cairn_may_have_extent(part->owner, tier) ||
        (part->copy != (int)tier && cairn_set_aside(id, tier, part->size) != CAIRN_VERDICT_OK))
        return CAIRN_FAIL(
            CAIRN_OUT_OF_MEMORY, "%s: its budget of %.1f MiB is used up", cairn_tier_name(tier),
            (double)cairn_registry_figures(cairn_pager.registry, tier).budget / 0x1p20);
    cairn_status status = cairn_store_extent_take(part->owner, tier);
    bool has_extent = status == CAIRN_OK;
    if (has_extent)
        status = cairn_write_copy(part, tier, data, task);
    cairn_registry_remove(cairn_pager.registry, id);
    if (has_extent && status != CAIRN_OK)
        cairn_store_extent_drop(part->owner, tier);
    return status == CAIRN_REFUSED ? CAIRN_OUT_OF_MEMORY : status;
}

cairn_status cairn_spill_part(const cairn_part *part, char *data, uint64_t task, cairn_tier *out) {
    if (part->owner->is_pinned && part->owner->home != CAIRN_NO_TIER) {
        *out = (cairn_tier)part->owner->home;
        return spill_into(part, *out, data, task);
    }
    char causes[CAIRN_MESSAGE_SIZE] = "";
    cairn_status status = CAIRN_OUT_OF_MEMORY;
    for (int i = 0; i < cairn_pager.spill_count; i++) {
        *out = cairn_pager.spill_to[i];
        cairn_status own = spill_into(part, *out, data, task);
        if (own == CAIRN_OK)
            return CAIRN_OK;
        size_t used = strlen(causes);
        snprintf(causes + used, sizeof causes - used, "%s%s", used ? "; " : "", cairn_last_error());
        status = own == CAIRN_OUT_OF_MEMORY ? status : own;
    }
    return CAIRN_FAIL(status, "Cannot evict to %s", causes);
}

cairn_status cairn_clean_part(cairn_part *part, char *data, uint64_t task) {
    cairn_tier tier = CAIRN_NVME_MMAP;
    CAIRN_TRY(cairn_spill_part(part, data, task, &tier));
    cairn_part_set_copy(part, tier);
    cairn_part_set_dirty(part, false);
    cairn_store_extent_drop(part->owner, tier);
    return CAIRN_OK;
}
