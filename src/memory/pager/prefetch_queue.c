#include "memory/pager/prefetch_queue.h"

#include "memory/pager/access_plan.h"

enum {
    /* A time is a task's number, and then its piece's. */
    PIECE_BITS = 22,
    /* Each frame that is filled early is one less for what will be used again, so the movers stay
     * only far enough ahead to keep a disk busy. */
    BUDGET_PER_WINDOW = 16,
    LEAST_WINDOW = 2,
    MOST_WINDOW = 64
};

struct cairn_access_plan {
    uint64_t task;
    cairn_access_plan *earlier, *later;
    cairn_list records;
    cairn_visit *visits;
    int64_t count, capacity;
    int64_t pieces, pieces_passed;
    int64_t published, passed; /* visits */
    int64_t ready;             /* visits that the movers have dealt with */
};

static cairn_access_plan *last;
static cairn_access_plan *cursor; /* no access_plan before it has a visit to deal with */

static uint64_t time_of(const cairn_access_plan *access_plan, int64_t piece) {
    return access_plan->task << PIECE_BITS | (uint64_t)cairn_min(piece, (1 << PIECE_BITS) - 1);
}

static void move_cursor_back(cairn_access_plan *access_plan) {
    if (!cursor || access_plan->task < cursor->task)
        cursor = access_plan;
}

static bool is_ready(const cairn_visit *visit) {
    return visit->part->page->frame != CAIRN_NO_FRAME &&
           !(visit->loads && cairn_part_is_away(visit->part));
}

const cairn_visit *cairn_prefetch_next(void) {
    int64_t window =
        cairn_clamp(cairn_pager.frame_limit / BUDGET_PER_WINDOW, LEAST_WINDOW, MOST_WINDOW);
    for (; cursor; cursor = cursor->later) {
        for (; cursor->ready < cursor->published; cursor->ready++) {
            const cairn_visit *visit = &cursor->visits[cursor->ready];
            if (!is_ready(visit))
                return cairn_pager.awaited_pages < window || visit->part->page->holds > 0 ||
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
        cairn_access_plan *access_plan = visit->access_plan;
        access_plan->ready = cairn_min(access_plan->ready, visit - access_plan->visits);
        move_cursor_back(access_plan);
    }
}

void cairn_prefetch_nudge(void) {
    if (cairn_prefetch_next() || cairn_pager.frames.count > cairn_pager.frame_limit)
        pthread_cond_signal(&cairn_pager.work);
}

cairn_status cairn_access_plan_begin(cairn_access_plan **out) {
    cairn_access_plan *access_plan = calloc(1, sizeof *access_plan);
    if (!access_plan)
        return CAIRN_NO_HEAP("an access plan");
    cairn_page_table_lock();
    access_plan->task = ++cairn_pager.last_task;
    access_plan->earlier = last;
    if (last)
        last->later = access_plan;
    last = access_plan;
    cairn_page_table_unlock();
    *out = access_plan;
    return CAIRN_OK;
}

uint64_t cairn_access_plan_task(const cairn_access_plan *access_plan) {
    return access_plan->task;
}

cairn_status cairn_access_plan_keep(cairn_access_plan *access_plan, const cairn_buffer *buffer) {
    if (!buffer || !buffer->paged)
        return CAIRN_OK;
    CAIRN_TRY(cairn_list_add(&access_plan->records, buffer->paged));
    cairn_page_table_lock();
    buffer->paged->references++;
    cairn_page_table_unlock();
    return CAIRN_OK;
}

cairn_status cairn_access_plan_add(cairn_access_plan *access_plan, const cairn_working_set *needs) {
    if (access_plan->count + needs->count > access_plan->capacity) {
        int64_t capacity = 2 * access_plan->count + needs->count;
        cairn_visit *visits = realloc(access_plan->visits, (size_t)capacity * sizeof *visits);
        if (!visits)
            return CAIRN_NO_HEAP("an access plan");
        access_plan->visits = visits;
        access_plan->capacity = capacity;
    }
    for (int64_t i = 0; i < needs->count; i++)
        access_plan->visits[access_plan->count++] =
            (cairn_visit){.part = needs->items[i].part,
                          .access_plan = access_plan,
                          .time = time_of(access_plan, access_plan->pieces),
                          .loads = needs->items[i].access & CAIRN_READ};
    access_plan->pieces++;
    return CAIRN_OK;
}

/* A replay publishes as it starts, by when later tasks have. */
static void link_visit(cairn_visit *visit) {
    cairn_page *page = visit->part->page;
    visit->earlier = page->last_visit;
    while (visit->earlier && visit->earlier->time > visit->time)
        visit->earlier = visit->earlier->earlier;
    cairn_visit **link = visit->earlier ? &visit->earlier->later : &page->first_visit;
    visit->later = *link;
    *link = visit;
    *(visit->later ? &visit->later->earlier : &page->last_visit) = visit;
}

void cairn_access_plan_publish(cairn_access_plan *access_plan) {
    cairn_page_table_lock();
    for (; access_plan->published < access_plan->count; access_plan->published++)
        link_visit(&access_plan->visits[access_plan->published]);
    move_cursor_back(access_plan);
    cairn_prefetch_nudge();
    cairn_page_table_unlock();
}

static void pass_visits(cairn_access_plan *access_plan, uint64_t time) {
    for (; access_plan->passed < access_plan->published &&
           access_plan->visits[access_plan->passed].time <= time;
         access_plan->passed++) {
        const cairn_visit *visit = &access_plan->visits[access_plan->passed];
        cairn_page *page = visit->part->page;
        *(visit->earlier ? &visit->earlier->later : &page->first_visit) = visit->later;
        *(visit->later ? &visit->later->earlier : &page->last_visit) = visit->earlier;
        cairn_page_set_awaited(page, false);
    }
    access_plan->ready = cairn_max(access_plan->ready, access_plan->passed);
    cairn_prefetch_nudge();
}

void cairn_access_plan_pass(cairn_access_plan *access_plan) {
    cairn_page_table_lock();
    pass_visits(access_plan, time_of(access_plan, access_plan->pieces_passed++));
    cairn_page_table_unlock();
}

void cairn_access_plan_end(cairn_access_plan *access_plan) {
    if (!access_plan)
        return;
    cairn_page_table_lock();
    pass_visits(access_plan, UINT64_MAX);
    if (cursor == access_plan)
        cursor = access_plan->later;
    if (access_plan->earlier)
        access_plan->earlier->later = access_plan->later;
    *(access_plan->later ? &access_plan->later->earlier : &last) = access_plan->earlier;
    for (int i = 0; i < access_plan->records.count; i++)
        cairn_record_drop(access_plan->records.items[i]);
    cairn_page_table_unlock();
    cairn_list_clear(&access_plan->records, NULL);
    free(access_plan->visits);
    free(access_plan);
}
