#include "memory/pager/moves.h"

#include <stdio.h>
#include <string.h>

#include "memory/bounce.h"
#include "memory/pager/budget.h"
#include "memory/pager/copies.h"
#include "memory/pager/frames.h"
#include "memory/pager/holds.h"
#include "memory/pager/loads.h"

#define REFUSE(why, ...) (*verdict = CAIRN_VERDICT_##why, CAIRN_FAIL(CAIRN_REFUSED, __VA_ARGS__))

static cairn_tier tier_of(const cairn_paged *record) {
    if (record->is_pinned && record->home != CAIRN_NO_TIER)
        return (cairn_tier)record->home;
    int coldest = CAIRN_NO_TIER;
    bool is_warm = false;
    for (int64_t i = 0; i < record->part_count; i++) {
        const cairn_part *part = &record->parts[i];
        if (cairn_part_is_away(part) && cairn_part_source(part) > coldest)
            coldest = cairn_part_source(part);
        is_warm |= part->is_warm;
    }
    if (coldest != CAIRN_NO_TIER)
        return (cairn_tier)coldest;
    return is_warm ? CAIRN_RAM_WARM : CAIRN_RAM_HOT;
}

cairn_tier cairn_tier_of(const cairn_buffer *buffer) {
    cairn_page_table_lock();
    cairn_tier tier = buffer->paged ? tier_of(buffer->paged) : CAIRN_RAM_HOT;
    cairn_page_table_unlock();
    return tier;
}

static cairn_status refuse_for_budget(cairn_tier tier, uint64_t bytes, cairn_verdict *verdict) {
    cairn_tier_figures figures = cairn_registry_figures(cairn_pager.registry, tier);
    return REFUSE(NO_BUDGET, "%s has no room for %.1f MiB: it holds %.1f of its budget of %.1f MiB",
                  cairn_tier_name(tier), (double)bytes / 0x1p20, (double)figures.bytes / 0x1p20,
                  (double)figures.budget / 0x1p20);
}

static bool has_good_copy(const cairn_part *part, cairn_tier tier) {
    return part->copy == (int)tier && !part->is_dirty && !part->bundle;
}

/* A part that is outside RAM goes by way of `bounce`, so that the move evicts nothing. */
static cairn_status copy_part(cairn_part *part, cairn_tier tier, char *bounce, uint64_t task) {
    while (part->page->is_busy)
        cairn_page_table_wait();
    if (has_good_copy(part, tier))
        return CAIRN_OK;
    char *data = part->is_resident && !part->missing
                     ? part->data
                     : bounce + (uintptr_t)part->data % CAIRN_HUGE_PAGE;
    cairn_page_set_busy(part->page, true);
    cairn_status status = CAIRN_OK;
    if (cairn_part_is_away(part))
        status = cairn_read_part(part, data, task);
    else if (!part->is_resident)
        memset(data, 0, part->size);
    if (status == CAIRN_OK)
        status = cairn_write_copy(part, tier, data, task);
    cairn_page_set_busy(part->page, false);
    return status;
}

static void wait_for_pages(const cairn_paged *record) {
    for (int64_t i = 0; i < record->part_count;) {
        if (record->parts[i++].page->is_busy) {
            cairn_page_table_wait();
            i = 0;
        }
    }
}

static void settle_in(cairn_paged *record, cairn_tier tier) {
    if (cairn_is_pinned_in_ram(record))
        cairn_record_pin_pages(record, -1);
    record->home = tier;
    for (int64_t i = 0; i < record->part_count; i++) {
        cairn_part *part = &record->parts[i];
        cairn_part_set_copy(part, tier);
        cairn_part_set_resident(part, false);
        cairn_drop_frame_if_idle(part->page);
    }
}

/* The old copies and frames are kept until every part has been written, so a failure loses
 * nothing. */
static cairn_status copy_out(cairn_paged *record, cairn_tier tier, uint64_t aside) {
    uint64_t task = ++cairn_pager.last_task;
    char *bounce = NULL;
    cairn_status status = cairn_bounce_take(&bounce);
    if (status == CAIRN_OK)
        status = cairn_store_extent_take(record, tier);
    bool has_extent = status == CAIRN_OK;
    for (int64_t i = 0; status == CAIRN_OK && i < record->part_count; i++)
        status = copy_part(&record->parts[i], tier, bounce, task);
    wait_for_pages(record);
    cairn_registry_remove(cairn_pager.registry, aside);
    if (status == CAIRN_OK)
        settle_in(record, tier);
    if (has_extent)
        cairn_store_extent_drop(record, tier);
    cairn_bounce_give_back(bounce);
    return status;
}

static cairn_status wait_until_unused(const cairn_paged *record, cairn_verdict *verdict) {
    for (; record->holds > 0 || record->is_moving; cairn_page_table_wait())
        for (int64_t i = 0; i < record->part_count; i++)
            if (record->parts[i].opened > 0)
                return REFUSE(REFUSED_HOTLOCK, "a host call is using the tensor");
    return CAIRN_OK;
}

static cairn_status move_out(cairn_paged *record, cairn_tier tier, cairn_verdict *verdict) {
    CAIRN_TRY(wait_until_unused(record, verdict));
    uint64_t bytes = 0;
    for (int64_t i = 0; i < record->part_count; i++)
        bytes += record->parts[i].copy == (int)tier ? 0 : record->parts[i].size;
    uint64_t aside = (uintptr_t)&bytes;
    if (!cairn_may_have_extent(record, tier) ||
        (bytes > 0 && cairn_set_aside(aside, tier, bytes) != CAIRN_VERDICT_OK))
        return refuse_for_budget(tier, bytes, verdict);
    record->is_moving = true;
    cairn_status status = copy_out(record, tier, aside);
    if (status == CAIRN_REFUSED)
        *verdict = CAIRN_VERDICT_NO_BUDGET;
    record->is_moving = false;
    cairn_page_table_changed();
    return status;
}

static bool is_all_in_files(const cairn_paged *record) {
    for (int64_t i = 0; i < record->part_count; i++)
        if (!record->parts[i].backing)
            return false;
    return true;
}

/* A buffer's own files count as NVME_MMAP, so a move there need not write. */
static cairn_status move_out_or_drop(cairn_paged *record, cairn_tier tier, cairn_verdict *verdict) {
    wait_for_pages(record);
    if (tier != CAIRN_NVME_MMAP || record->holds > 0 || !is_all_in_files(record))
        return move_out(record, tier, verdict);
    record->home = tier;
    for (int64_t i = 0; i < record->part_count; i++) {
        cairn_part_set_resident(&record->parts[i], false);
        cairn_drop_frame_if_idle(record->parts[i].page);
    }
    return CAIRN_OK;
}

static void settle_in_ram(cairn_paged *record, cairn_tier tier, bool pins) {
    if (pins && !cairn_is_pinned_in_ram(record))
        cairn_record_pin_pages(record, 1);
    record->is_pinned = pins;
    record->home = CAIRN_NO_TIER;
    for (int64_t i = 0; i < record->part_count; i++) {
        cairn_part_set_dirty(&record->parts[i], true);
        cairn_part_set_copy(&record->parts[i], CAIRN_NO_TIER);
        cairn_part_set_warm(&record->parts[i], tier == CAIRN_RAM_WARM);
    }
}

static cairn_status bring_in(cairn_paged *record, const cairn_working_set *set, cairn_tier tier,
                             bool pins, cairn_verdict *verdict) {
    int64_t pages = 0;
    for (int64_t i = 0; i < record->part_count; i++)
        pages += record->parts[i].page->pins == 0;
    if (cairn_pager_check_fit("The tensor", pages) != CAIRN_OK)
        return REFUSE(NO_BUDGET, "%s", cairn_last_error());
    cairn_residency_policy policy = {.name = "The tensor", .task = ++cairn_pager.last_task};
    CAIRN_TRY(cairn_bring_in(set, &policy));
    wait_for_pages(record);
    settle_in_ram(record, tier, pins);
    cairn_let_go(set);
    return CAIRN_OK;
}

static cairn_status move_in(const cairn_buffer *buffer, cairn_tier tier, bool pins,
                            cairn_verdict *verdict) {
    cairn_paged *record = buffer->paged;
    if (tier == CAIRN_RAM_WARM && tier_of(record) != tier) {
        uint64_t aside = (uintptr_t)&record;
        if (cairn_set_aside(aside, tier, record->size) != CAIRN_VERDICT_OK &&
            record->size / CAIRN_HUGE_PAGE < (uint64_t)cairn_pager.frame_limit)
            return refuse_for_budget(tier, record->size, verdict);
        cairn_registry_remove(cairn_pager.registry, aside);
    }
    /* The move drops the buffer's copies, which leaves it dirty, so it counts as a write. */
    cairn_working_set set = {0};
    cairn_working_set_add_bytes(&set, buffer, (cairn_extent){0, (int64_t)buffer->size},
                                CAIRN_READ_WRITE);
    cairn_status status = cairn_working_set_settle(&set);
    if (status == CAIRN_OK)
        status = bring_in(record, &set, tier, pins, verdict);
    cairn_working_set_clear(&set);
    return status;
}

/* Eviction may have put only some of it there. */
static bool is_partly_in(const cairn_paged *record, cairn_tier tier) {
    for (int64_t i = 0; !cairn_tier_is_cpu_memory(tier) && i < record->part_count; i++)
        if (record->parts[i].is_resident || cairn_part_source(&record->parts[i]) != (int)tier)
            return !record->is_pinned;
    return false;
}

static cairn_status move(cairn_buffer *buffer, cairn_tier tier, cairn_verdict direction,
                         cairn_verdict *verdict) {
    cairn_paged *record = buffer->paged;
    cairn_tier from = tier_of(record);
    bool demotes = direction == CAIRN_VERDICT_DEMOTED;
    if (demotes ? tier < from || (tier == from && !is_partly_in(record, tier)) : tier >= from)
        return REFUSE(INVALID, "the tensor is in %s, and %s is no %s", cairn_tier_name(from),
                      cairn_tier_name(tier), demotes ? "colder" : "hotter");
    if (demotes && record->is_pinned)
        return REFUSE(REFUSED_HOTLOCK, "the tensor is pinned in %s", cairn_tier_name(from));
    CAIRN_TRY(cairn_tier_is_cpu_memory(tier) ? move_in(buffer, tier, record->is_pinned, verdict)
                                             : move_out_or_drop(record, tier, verdict));
    *verdict = direction;
    return CAIRN_OK;
}

/* Releases the extents that a move has emptied, so that their space is free when it returns.
 * Then unlocks. */
static cairn_status finish(cairn_status status) {
    char message[CAIRN_MESSAGE_SIZE];
    snprintf(message, sizeof message, "%s", cairn_last_error());
    cairn_release_dead_extents();
    cairn_page_table_unlock();
    return status == CAIRN_OK ? status : CAIRN_FAIL(status, "%s", message);
}

cairn_status cairn_move(cairn_buffer *buffer, cairn_tier tier, cairn_verdict direction,
                        cairn_verdict *verdict) {
    cairn_page_table_lock();
    return finish(move(buffer, tier, direction, verdict));
}

cairn_status cairn_pin(cairn_buffer *buffer, cairn_verdict *verdict) {
    cairn_page_table_lock();
    cairn_paged *record = buffer->paged;
    cairn_status status = CAIRN_OK;
    while (record->is_moving)
        cairn_page_table_wait();
    if (record->home != CAIRN_NO_TIER)
        record->is_pinned = true;
    else if (!record->is_pinned)
        status = move_in(buffer, tier_of(record) == CAIRN_RAM_WARM ? CAIRN_RAM_WARM : CAIRN_RAM_HOT,
                         true, verdict);
    if (status == CAIRN_OK)
        *verdict = CAIRN_VERDICT_OK;
    return finish(status);
}

void cairn_unpin(cairn_buffer *buffer) {
    cairn_page_table_lock();
    cairn_paged *record = buffer->paged;
    if (cairn_is_pinned_in_ram(record))
        cairn_record_pin_pages(record, -1);
    record->is_pinned = false;
    if ((int)tier_of(record) != record->home)
        record->home = CAIRN_NO_TIER;
    cairn_page_table_changed();
    cairn_page_table_unlock();
}

static cairn_status locate(cairn_paged *record, uint64_t *address) {
    if (!record->is_pinned)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "only a pinned buffer has an address in its tier");
    if (record->home == CAIRN_NO_TIER) {
        *address = (uintptr_t)record->data;
        return CAIRN_OK;
    }
    cairn_tier tier = (cairn_tier)record->home;
    if (tier > CAIRN_NVME_MMAP)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "%s cannot be read in place", cairn_tier_name(tier));
    /* Ops may have written a copy in RAM. */
    CAIRN_TRY(move_out(record, tier, &(cairn_verdict){0}));
    cairn_store_extent *extent = record->extents[tier];
    CAIRN_TRY(extent->store->kind->locate(extent, address));
    *address += (uintptr_t)record->data % CAIRN_IO_UNIT;
    return CAIRN_OK;
}

cairn_status cairn_locate_in_tier(cairn_buffer *buffer, uint64_t *address) {
    cairn_page_table_lock();
    return finish(locate(buffer->paged, address));
}
