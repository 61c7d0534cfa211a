#include "memory/pager/prefetch_queue.h"

#include "memory/pager/access_plan.h"

enum {
    /* A visit's time has its task's number in the high bits, and its tile's in these low
     * ones. */
    TILE_BITS = 22,
    /* Each frame that is filled early is one less for what will be used again, so prefetch stays
     * only far enough ahead to keep a disk busy. */
    BUDGET_PER_WINDOW = 16,
    LEAST_WINDOW = 2,
    MOST_WINDOW = 64
};

struct cairn_access_plan {
    uint64_t task;
    /* Not 0 for a plan within another. All of its visits have this time, that of the outer tile. */
    uint64_t within;
    cairn_access_plan *earlier, *later;
    cairn_list records;
    cairn_visit *visits;
    int64_t count, capacity;
    int64_t tiles, tiles_passed;
    int64_t published, passed; /* visits */
    int64_t ready;             /* visits that prefetch has dealt with */
};

static cairn_access_plan *last;
static cairn_access_plan *cursor; /* no earlier plan has a visit left to prefetch */

static uint64_t time_of(const cairn_access_plan *plan, int64_t tile) {
    if (plan->within)
        return plan->within;
    return plan->task << TILE_BITS | (uint64_t)cairn_min(tile, (1 << TILE_BITS) - 1);
}

static void move_cursor_back(cairn_access_plan *plan) {
    if (!cursor || plan->task < cursor->task || (plan->task == cursor->task && plan->within))
        cursor = plan;
}

static bool is_ready(const cairn_visit *visit) {
    return visit->part->page->frame != CAIRN_NO_FRAME &&
           !cairn_part_lacks(visit->part, visit->loads);
}

const cairn_visit *cairn_prefetch_next(void) {
    int64_t window =
        cairn_clamp(cairn_pager.frame_limit / BUDGET_PER_WINDOW, LEAST_WINDOW, MOST_WINDOW);
    for (; cursor; cursor = cursor->later) {
        for (; cursor->ready < cursor->published; cursor->ready++) {
            const cairn_visit *visit = &cursor->visits[cursor->ready];
            /* Later visits may have filled the window before an inner plan was known. */
            const int64_t most = cursor->within ? 2 * window : window;
            if (!is_ready(visit))
                return cairn_pager.awaited_pages < most || visit->part->page->holds > 0 ||
                               visit->part->page->frame != CAIRN_NO_FRAME
                           ? visit
                           : NULL;
        }
    }
    return NULL;
}

void cairn_prefetch_skip(void) {
    cursor->ready++;
}

void cairn_prefetch_revisit(const cairn_page *page) {
    for (const cairn_visit *visit = page->first_visit; visit; visit = visit->later) {
        cairn_access_plan *plan = visit->access_plan;
        plan->ready = cairn_min(plan->ready, visit - plan->visits);
        move_cursor_back(plan);
    }
}

void cairn_prefetch_nudge(void) {
    if (cairn_prefetch_next() || cairn_pager.frames.count > cairn_pager.frame_limit)
        pthread_cond_signal(&cairn_pager.work);
}

cairn_status cairn_access_plan_begin(cairn_access_plan **out) {
    cairn_access_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return CAIRN_NO_HEAP("an access plan");
    cairn_page_table_lock();
    plan->task = ++cairn_pager.last_task;
    plan->earlier = last;
    if (last)
        last->later = plan;
    last = plan;
    cairn_page_table_unlock();
    *out = plan;
    return CAIRN_OK;
}

cairn_status cairn_access_plan_begin_within(cairn_access_plan *outer, cairn_access_plan **out) {
    cairn_access_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return CAIRN_NO_HEAP("an access plan");
    cairn_page_table_lock();
    plan->task = outer->task;
    plan->within = time_of(outer, outer->tiles_passed);
    plan->earlier = outer->earlier;
    plan->later = outer;
    if (outer->earlier)
        outer->earlier->later = plan;
    outer->earlier = plan;
    cairn_page_table_unlock();
    *out = plan;
    return CAIRN_OK;
}

uint64_t cairn_access_plan_task(const cairn_access_plan *plan) {
    return plan->task;
}

cairn_status cairn_access_plan_keep(cairn_access_plan *plan, const cairn_buffer *buffer) {
    if (!buffer || !buffer->paged)
        return CAIRN_OK;
    CAIRN_TRY(cairn_list_add(&plan->records, buffer->paged));
    cairn_page_table_lock();
    buffer->paged->references++;
    cairn_page_table_unlock();
    return CAIRN_OK;
}

cairn_status cairn_access_plan_add(cairn_access_plan *plan, const cairn_working_set *set) {
    if (plan->count + set->count > plan->capacity) {
        int64_t capacity = 2 * plan->count + set->count;
        cairn_visit *visits = realloc(plan->visits, (size_t)capacity * sizeof *visits);
        if (!visits)
            return CAIRN_NO_HEAP("an access plan");
        plan->visits = visits;
        plan->capacity = capacity;
    }
    for (const cairn_part_use *use = set->items; use < set->items + set->count; use++)
        plan->visits[plan->count++] =
            (cairn_visit){.part = use->part,
                          .access_plan = plan,
                          .time = time_of(plan, plan->tiles),
                          .tile = plan->tiles,
                          .loads = use->access & CAIRN_READ ? use->chunks : 0};
    plan->tiles++;
    return CAIRN_OK;
}

/* Keeps a page's visits in order of time. A replay publishes only as it starts, after later
 * tasks have. */
static void link_visit(cairn_visit *visit) {
    cairn_page *page = visit->part->page;
    if (!visit->access_plan->within)
        page->heat = 0;
    visit->earlier = page->last_visit;
    while (visit->earlier && visit->earlier->time > visit->time)
        visit->earlier = visit->earlier->earlier;
    cairn_visit **link = visit->earlier ? &visit->earlier->later : &page->first_visit;
    visit->later = *link;
    *link = visit;
    *(visit->later ? &visit->later->earlier : &page->last_visit) = visit;
}

void cairn_access_plan_publish(cairn_access_plan *plan) {
    cairn_page_table_lock();
    for (; plan->published < plan->count; plan->published++)
        link_visit(&plan->visits[plan->published]);
    move_cursor_back(plan);
    cairn_prefetch_nudge();
    cairn_page_table_unlock();
}

static void pass_visits(cairn_access_plan *plan, int64_t tile) {
    for (; plan->passed < plan->published && plan->visits[plan->passed].tile <= tile;
         plan->passed++) {
        const cairn_visit *visit = &plan->visits[plan->passed];
        cairn_page *page = visit->part->page;
        *(visit->earlier ? &visit->earlier->later : &page->first_visit) = visit->later;
        *(visit->later ? &visit->later->earlier : &page->last_visit) = visit->earlier;
        cairn_page_set_awaited(page, false);
    }
    plan->ready = cairn_max(plan->ready, plan->passed);
    cairn_prefetch_nudge();
}

void cairn_access_plan_pass(cairn_access_plan *plan) {
    cairn_page_table_lock();
    pass_visits(plan, plan->tiles_passed++);
    cairn_page_table_unlock();
}

void cairn_access_plan_end(cairn_access_plan *plan) {
    if (!plan)
        return;
    cairn_page_table_lock();
    pass_visits(plan, INT64_MAX);
    if (cursor == plan)
        cursor = plan->later;
    if (plan->earlier)
        plan->earlier->later = plan->later;
    *(plan->later ? &plan->later->earlier : &last) = plan->earlier;
    for (int i = 0; i < plan->records.count; i++)
        cairn_record_drop(plan->records.items[i]);
    cairn_page_table_unlock();
    cairn_list_clear(&plan->records, NULL);
    free(plan->visits);
    free(plan);
}
