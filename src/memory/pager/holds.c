#include "memory/pager/holds.h"

#include <stdio.h>

#include "base/os.h"
#include "memory/pager/budget.h"
#include "memory/pager/frames.h"
#include "memory/pager/loads.h"
#include "memory/pager/options.h"
#include "memory/pager/prefetch_queue.h"

int64_t cairn_unpinned_pages(const cairn_working_set *set) {
    int64_t pages = 0;
    if (cairn_pager.pinned_pages == 0)
        return set->pages;
    cairn_page_table_lock();
    for (int64_t i = 0; i < set->count; i++) {
        const cairn_page *page = set->items[i].part->page;
        pages += page->pins == 0 && (i == 0 || set->items[i - 1].part->page != page);
    }
    cairn_page_table_unlock();
    return pages;
}

static void defer_error(cairn_residency_policy *policy, cairn_status status) {
    if (policy->deferred_error != CAIRN_OK)
        return;
    policy->deferred_error = status;
    snprintf(policy->message, sizeof policy->message,
             "%s. The work ran past the RAM budget instead, and nothing was lost",
             cairn_last_error());
}

/* Waits until the pages fit beside those that others hold. */
static cairn_status wait_until_fits(const cairn_working_set *set, cairn_residency_policy *policy) {
    for (;; cairn_page_table_wait()) {
        int64_t more = 0;
        bool is_moving = false;
        for (int64_t i = 0; i < set->count; i++) {
            const cairn_part *part = set->items[i].part;
            more +=
                part->page->holds == 0 && (i == 0 || set->items[i - 1].part->page != part->page);
            is_moving |= part->owner->is_moving;
        }
        if (is_moving)
            continue;
        if (more == 0 || more <= cairn_pager.frame_limit - cairn_pager.held_pages)
            return CAIRN_OK;
        if (cairn_pager.running > 0)
            continue;
        cairn_status status = cairn_pager_fail_to_fit(policy->name, more, cairn_pager.held_pages);
        if (!policy->may_overrun)
            return status;
        defer_error(policy, status);
        return CAIRN_OK;
    }
}

/* Work that only reads may always go past the budget. Its pages stay clean, so later reads can
 * reuse their frames, and tensors stay readable while no store takes writes. */
static cairn_status find_frame(cairn_page *page, cairn_residency_policy *policy, bool writes) {
    cairn_status status = cairn_take_frame(page, policy->task, 0);
    if (status == CAIRN_OK || (writes && !policy->may_overrun) ||
        cairn_take_extra_frame(page) != CAIRN_OK)
        return status;
    if (writes)
        defer_error(policy, status);
    return CAIRN_OK;
}

static cairn_status fetch(const cairn_part_use *use, cairn_residency_policy *policy, bool writes) {
    cairn_part *part = use->part;
    cairn_page *page = part->page;
    cairn_page_set_busy(page, true);
    cairn_status status =
        page->frame == CAIRN_NO_FRAME ? find_frame(page, policy, writes) : CAIRN_OK;
    policy->failed_tier = status == CAIRN_OK
                              ? cairn_part_source(part)
                              : (int)cairn_pager.spill_to[cairn_pager.spill_count - 1];
    if (status == CAIRN_OK && cairn_part_is_away(part)) {
        status = cairn_load_part(part, use->chunks, policy->task);
    } else if (status == CAIRN_OK) {
        cairn_part_set_resident(part, true);
        cairn_part_set_dirty(part, true);
    }
    cairn_page_set_busy(page, false);
    return status;
}

static bool is_loaded(const cairn_part_use *use) {
    return use->part->is_resident && !cairn_part_lacks(use->part, use->chunks);
}

/* The I/O threads may be loading some of the pages, and this thread loads the others
 * meanwhile. */
static cairn_status fetch_all(const cairn_working_set *set, cairn_residency_policy *policy) {
    const cairn_part_use *end = set->items + set->count;
    bool writes = false;
    for (const cairn_part_use *use = set->items; use < end; use++)
        writes |= (use->access & CAIRN_WRITE) != 0;
    cairn_status status = CAIRN_OK;
    for (const cairn_part_use *use = set->items; status == CAIRN_OK && use < end;) {
        if (is_loaded(use) && !use->part->page->is_busy) {
            use++;
            continue;
        }
        const cairn_part_use *next = use;
        while (next < end && (is_loaded(next) || next->part->page->is_busy))
            next++;
        const int64_t began = cairn_os_now_ns();
        if (next < end)
            status = fetch(next, policy, writes);
        else
            cairn_page_table_wait();
        cairn_pager.counts[CAIRN_WAITING_NS] += (uint64_t)(cairn_os_now_ns() - began);
    }
    return status;
}

/* Keeps the longest gap between a page's uses, since one that is used twice in a row in each
 * cycle is still far from its next use. A gap is forgotten once twice its length has passed without
 * another like it. */
static void note_use(cairn_page *page) {
    uint64_t now = ++cairn_pager.clock;
    uint64_t gap = page->used_at ? now - page->used_at : 0;
    if (2 * gap >= page->gap || now - page->gap_at > 2 * page->gap) {
        page->gap = gap;
        page->gap_at = now;
    }
    page->used_at = now;
}

static void count_holds(const cairn_working_set *set, int change) {
    for (int64_t i = 0; i < set->count; i++) {
        cairn_page_hold(set->items[i].part->page, change);
        set->items[i].part->owner->holds += change;
    }
}

cairn_status cairn_bring_in(const cairn_working_set *set, cairn_residency_policy *policy) {
    CAIRN_TRY(wait_until_fits(set, policy));
    count_holds(set, 1);
    cairn_pager.running++;
    cairn_status status = fetch_all(set, policy);
    cairn_pager.running--;
    if (status != CAIRN_OK) {
        cairn_let_go(set);
        return CAIRN_FAIL(status, "%s: %s", policy->name, cairn_last_error());
    }
    for (int64_t i = 0; i < set->count; i++) {
        cairn_part *part = set->items[i].part;
        if (i == 0 || set->items[i - 1].part->page != part->page)
            note_use(part->page);
        cairn_part_touch(part);
        if (set->items[i].access & CAIRN_WRITE)
            cairn_part_set_dirty(part, true);
        if (!part->owner->is_pinned)
            part->owner->home = CAIRN_NO_TIER;
    }
    cairn_page_table_changed();
    return CAIRN_OK;
}

void cairn_let_go(const cairn_working_set *set) {
    count_holds(set, -1);
    cairn_page_table_changed();
    cairn_prefetch_nudge();
}

static bool should_pause(const cairn_residency_policy *policy, cairn_status status) {
    return status == CAIRN_SYSTEM_ERROR && policy->may_overrun && policy->timeline &&
           cairn_setting_of_tier((cairn_tier)policy->failed_tier) &&
           policy->task > cairn_pager.given_up[policy->failed_tier];
}

/* No page is held between tries. An error that was deferred earlier belongs to the same outage,
 * and is dropped. */
static cairn_status pause_and_retry(const cairn_working_set *set, cairn_residency_policy *policy) {
    cairn_status status = CAIRN_SYSTEM_ERROR;
    for (int64_t tried_at = cairn_os_now_ns(); should_pause(policy, status);) {
        cairn_set_error("%s. The queued work is paused, and nothing is lost: it goes on when the "
                        "tier is back, so do not launch it again. To give it up, configure the "
                        "placement setting %s as none",
                        cairn_last_error(), cairn_setting_of_tier((cairn_tier)policy->failed_tier));
        cairn_timeline_pause(policy->timeline, tried_at);
        cairn_page_table_unlock();
        cairn_os_sleep_until(cairn_os_now_ns() + CAIRN_RETRY_NS);
        cairn_page_table_lock();
        cairn_pager.retried_at = tried_at = cairn_os_now_ns();
        policy->deferred_error = CAIRN_OK;
        status = cairn_bring_in(set, policy);
    }
    policy->has_paused = true;
    cairn_timeline_resume(policy->timeline);
    return status;
}

cairn_status cairn_hold(const cairn_working_set *set, cairn_residency_policy *policy) {
    cairn_page_table_lock();
    cairn_status status = cairn_bring_in(set, policy);
    if (should_pause(policy, status))
        status = pause_and_retry(set, policy);
    cairn_pager.running += status == CAIRN_OK;
    cairn_page_table_unlock();
    return status;
}

void cairn_release(const cairn_working_set *set) {
    cairn_page_table_lock();
    cairn_pager.running--;
    cairn_let_go(set);
    cairn_page_table_unlock();
}

void cairn_note_chosen(const cairn_working_set *set) {
    cairn_page_table_lock();
    for (int64_t i = 0; i < set->count; i++)
        cairn_heat_page(set->items[i].part->page);
    cairn_page_table_unlock();
}

bool cairn_discard(const cairn_buffer *buffer, cairn_extent extent) {
    cairn_paged *record = buffer->paged;
    bool any = false;
    cairn_page_table_lock();
    int64_t first =
        cairn_page_number(buffer->data + extent.begin) - cairn_page_number(record->data);
    for (int64_t i = first; i < record->part_count && !record->is_moving; i++) {
        cairn_part *part = &record->parts[i];
        if (part->data + part->size > buffer->data + extent.end)
            break;
        while (part->page->is_busy && cairn_part_is_away(part))
            cairn_page_table_wait();
        if (part->data < buffer->data + extent.begin || !cairn_part_is_away(part) ||
            record->is_moving)
            continue;
        any = true;
        cairn_part_set_resident(part, false);
        cairn_part_set_copy(part, CAIRN_NO_TIER);
    }
    cairn_page_table_unlock();
    return any;
}
