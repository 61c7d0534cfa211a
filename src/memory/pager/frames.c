/* The victim is the page whose next use is furthest off. Queued work says exactly when that is.
 * For any other page it is later still, and is guessed from the time between its last uses: in a
 * cycle, that picks the page just used, where LRU would pick the one needed next. An expert's uses
 * have no rhythm, so its guess comes from how often it has been chosen. */
#include "memory/pager/frames.h"

#include <math.h>
#include <stdio.h>

#include "base/os.h"
#include "memory/pager/bundles.h"
#include "memory/pager/copies.h"
#include "memory/pager/prefetch_queue.h"

enum {
    MOST_LOOKS = 1024,
    /* A page of many small parts costs more to move. */
    PARTS_PER_PAGE_COST = 8,
    /* Up to this share of the frames, dirty pages of a cycle are the last to go. */
    FRAMES_PER_KEPT_PAGE = 8,
    /* Heat fades over so many uses of pages for each frame, which is about a hundred tokens. */
    HEAT_LIFE = 256
};

typedef enum rank { SPARED, VISITED, UNVISITED, WARM, IDLE } rank;

/* Which dirty pages eviction may still try to write. A part that is pinned outside RAM can go
 * only to its own tier, so its failure says nothing about other pages. */
typedef enum writing { WRITE_NONE, WRITE_UNPINNED, WRITE_ANY } writing;

typedef struct candidate {
    cairn_page *page;
    rank rank;
    uint64_t distance;
} candidate;

cairn_status cairn_add_frame(cairn_page *page) {
    CAIRN_TRY(cairn_list_add(&cairn_pager.frames, page));
    page->frame = cairn_pager.frames.count - 1;
    uint64_t *peak = &cairn_pager.counts[CAIRN_PEAK_RESIDENT_BYTES];
    *peak =
        (uint64_t)cairn_max((int64_t)*peak, cairn_pager.frames.count * (int64_t)CAIRN_HUGE_PAGE);
    return CAIRN_OK;
}

void cairn_remove_frame(cairn_page *page) {
    cairn_page *last = cairn_pager.frames.items[--cairn_pager.frames.count];
    cairn_pager.frames.items[page->frame] = last;
    last->frame = page->frame;
    page->frame = CAIRN_NO_FRAME;
    cairn_page_set_awaited(page, false);
    cairn_prefetch_revisit(page);
}

static float heat_life(void) {
    return (float)cairn_max(cairn_pager.frames.count, 1) * HEAT_LIFE;
}

static float heat_of(const cairn_page *page) {
    return page->heat * expf(-(float)(cairn_pager.clock - page->heated_at) / heat_life());
}

void cairn_heat_page(cairn_page *page) {
    page->heat = heat_of(page) + 1;
    page->heated_at = cairn_pager.clock;
    if (cairn_pager.first_heated_at == 0)
        cairn_pager.first_heated_at = cairn_pager.clock;
}

/* The time that the heat was gathered over, for each use in it. */
static uint64_t mean_gap(const cairn_page *page) {
    float watched = fminf((float)(cairn_pager.clock - cairn_pager.first_heated_at), heat_life());
    return (uint64_t)(watched / fmaxf(heat_of(page), 0x1p-10F));
}

static uint64_t guess_distance(const cairn_page *page) {
    if (page->heat > 0)
        return mean_gap(page);
    uint64_t age = cairn_pager.clock - page->used_at;
    uint64_t distance = age <= page->gap ? page->gap - age : 2 * (age - page->gap);
    uint64_t cost =
        (page->dirty > 0 ? 2 : 1) * (1 + (uint64_t)page->resident / PARTS_PER_PAGE_COST);
    return distance / cost;
}

static bool has_pinned_changes(const cairn_page *page) {
    const cairn_part *part = page->parts;
    while (part && !(part->is_dirty && part->owner->is_pinned))
        part = part->next;
    return part != NULL;
}

static bool may_write(const cairn_page *page, writing allowed) {
    return allowed == WRITE_ANY || (allowed == WRITE_UNPINNED && !has_pinned_changes(page));
}

static candidate judge(cairn_page *page, uint64_t deadline, writing allowed) {
    const cairn_visit *visit = page->first_visit;
    if (page->holds > 0 || page->is_busy || (page->dirty > 0 && !may_write(page, allowed)) ||
        (visit && visit->time <= deadline))
        return (candidate){NULL, SPARED, 0};
    if (page->hot == 0 && !page->is_awaited)
        return (candidate){page, page->resident == 0 ? IDLE : WARM,
                           visit ? visit->time : UINT64_MAX};
    return visit ? (candidate){page, VISITED, visit->time}
                 : (candidate){page, UNVISITED, guess_distance(page)};
}

static candidate better(candidate best, candidate own) {
    return own.rank > best.rank || (own.rank == best.rank && own.distance > best.distance) ? own
                                                                                           : best;
}

/* Whichever pages of a cycle stay, they save as many loads. One that changes each time round, such
 * as a KV cache's, saves a write too. */
static bool is_dirty_in_cycle(const cairn_page *page) {
    return page->dirty > 0 && page->hot > 0 && page->heat == 0 &&
           cairn_pager.clock - page->used_at <= page->gap;
}

/* Among many frames, the best of a sample is nearly as good. */
static cairn_page *choose_victim(uint64_t deadline, writing allowed) {
    static int next;
    const cairn_list *frames = &cairn_pager.frames;
    candidate best = {NULL, SPARED, 0};
    candidate best_unkept = best;
    int looks = 0;
    int kept = 0;
    for (; looks < frames->count && (looks < MOST_LOOKS || !best.page); looks++) {
        next = next + 1 < frames->count ? next + 1 : 0;
        candidate own = judge(frames->items[next], deadline, allowed);
        best = better(best, own);
        if (is_dirty_in_cycle(frames->items[next]))
            kept++;
        else
            best_unkept = better(best_unkept, own);
    }
    return best_unkept.page && kept * FRAMES_PER_KEPT_PAGE <= looks ? best_unkept.page : best.page;
}

static cairn_status clean_page(cairn_page *page, uint64_t task) {
    cairn_status status = CAIRN_OK;
    cairn_page_set_busy(page, true);
    cairn_try_bundling(page, task);
    while (status == CAIRN_OK && page->dirty > 0 && page->holds == 0) {
        cairn_part *part = page->parts;
        while (!part->is_dirty)
            part = part->next;
        part->owner->references++;
        status = cairn_clean_part(part, part->data, task);
        cairn_record_drop(part->owner);
    }
    cairn_page_set_busy(page, false);
    return status;
}

static bool is_any_frame_busy(void) {
    for (int i = 0; i < cairn_pager.frames.count; i++)
        if (((const cairn_page *)cairn_pager.frames.items[i])->is_busy)
            return true;
    return false;
}

/* Evicts until there are fewer than `limit` frames. If this call evicted a page, that is *out:
 * the page table no longer gives it a frame, but its memory is still mapped. A part leaves RAM only
 * once its copy is safe. */
static cairn_status evict(int64_t limit, uint64_t task, uint64_t deadline, cairn_page **out) {
    char cause[CAIRN_MESSAGE_SIZE] = "Every page of the RAM budget is pinned or in use";
    cairn_status failure = CAIRN_OUT_OF_MEMORY;
    writing allowed = WRITE_ANY;
    while (cairn_pager.frames.count >= limit) {
        cairn_page *victim = choose_victim(deadline, allowed);
        if (!victim && (deadline || !is_any_frame_busy()))
            return CAIRN_FAIL(failure, "%s", cause);
        if (!victim) {
            cairn_page_table_wait();
            continue;
        }
        cairn_status status = victim->dirty > 0 ? clean_page(victim, task) : CAIRN_OK;
        if (status != CAIRN_OK) {
            allowed =
                allowed == WRITE_ANY && has_pinned_changes(victim) ? WRITE_UNPINNED : WRITE_NONE;
            failure = status;
            snprintf(cause, sizeof cause, "%s", cairn_last_error());
        } else if (victim->holds == 0) {
            for (cairn_part *part = victim->parts; part; part = part->next)
                cairn_part_set_resident(part, false);
            cairn_remove_frame(victim);
            *out = victim;
            break;
        }
    }
    return CAIRN_OK;
}

static cairn_status open_frame(cairn_page *page, cairn_page *donor) {
    bool opened = donor ? cairn_page_hand_over(donor->address, page->address)
                        : cairn_pages_open(page->address, CAIRN_HUGE_PAGE);
    if (!opened)
        return CAIRN_FAIL(CAIRN_OUT_OF_MEMORY, "The system refused the pager a page: it is out of "
                                               "memory, or vm.max_map_count is too low");
    cairn_status status = cairn_add_frame(page);
    if (status != CAIRN_OK)
        cairn_pages_close(page->address, CAIRN_HUGE_PAGE);
    return status;
}

cairn_status cairn_take_frame(cairn_page *page, uint64_t task, uint64_t deadline) {
    cairn_page *donor = NULL;
    CAIRN_TRY(evict(cairn_pager.frame_limit, task, deadline, &donor));
    return open_frame(page, donor);
}

cairn_status cairn_take_extra_frame(cairn_page *page) {
    static int64_t machine;
    if (machine == 0)
        machine = (int64_t)(cairn_os_memory_size() / CAIRN_HUGE_PAGE);
    if (cairn_pager.frames.count - cairn_pager.frame_limit >=
        (machine - cairn_pager.frame_limit) / 2)
        return CAIRN_OUT_OF_MEMORY;
    return open_frame(page, NULL);
}

cairn_status cairn_shed_frames(uint64_t task) {
    while (cairn_pager.frames.count > cairn_max(cairn_pager.frame_limit, cairn_pager.held_pages)) {
        cairn_page *victim = NULL;
        CAIRN_TRY(evict(cairn_pager.frame_limit + 1, task, 0, &victim));
        if (victim)
            cairn_pages_close(victim->address, CAIRN_HUGE_PAGE);
    }
    return CAIRN_OK;
}

void cairn_drop_frame_if_idle(cairn_page *page) {
    if (page->frame == CAIRN_NO_FRAME || page->resident > 0 || page->holds > 0 || page->is_busy)
        return;
    cairn_remove_frame(page);
    cairn_pages_close(page->address, CAIRN_HUGE_PAGE);
}
