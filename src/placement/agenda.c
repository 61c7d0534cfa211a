#include "placement/agenda.h"

#include "placement/forecast.h"

enum {
    /* A time is a task's number, and then its piece's. */
    PIECE_BITS = 22,
    /* Each frame that is filled early is one less for what will be used again, so the movers stay
     * only far enough ahead to keep a disk busy. */
    BUDGET_PER_WINDOW = 16,
    LEAST_WINDOW = 2,
    MOST_WINDOW = 64
};

struct cairn_forecast {
    uint64_t task;
    cairn_forecast *earlier, *later;
    cairn_list records;
    cairn_visit *visits;
    int64_t count, capacity;
    int64_t pieces, pieces_passed;
    int64_t published, passed; /* visits */
    int64_t ready;             /* visits that the movers have dealt with */
};

static cairn_forecast *last;
static cairn_forecast *cursor; /* no forecast before it has a visit to deal with */

static uint64_t time_of(const cairn_forecast *forecast, int64_t piece) {
    return forecast->task << PIECE_BITS | (uint64_t)cairn_min(piece, (1 << PIECE_BITS) - 1);
}

static void move_cursor_back(cairn_forecast *forecast) {
    if (!cursor || forecast->task < cursor->task)
        cursor = forecast;
}

static bool is_ready(const cairn_visit *visit) {
    return visit->part->page->frame != CAIRN_NO_FRAME &&
           !(visit->loads && cairn_part_is_away(visit->part));
}

const cairn_visit *cairn_agenda_next(void) {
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

void cairn_agenda_skip(void) {
    cursor->ready++;
}

void cairn_agenda_revisit(const cairn_page *page) {
    for (const cairn_visit *visit = page->first_visit; visit; visit = visit->later) {
        cairn_forecast *forecast = visit->forecast;
        forecast->ready = cairn_min(forecast->ready, visit - forecast->visits);
        move_cursor_back(forecast);
    }
}

void cairn_agenda_nudge(void) {
    if (cairn_agenda_next() || cairn_pager.frames.count > cairn_pager.frame_limit)
        pthread_cond_signal(&cairn_pager.work);
}

cairn_status cairn_forecast_begin(cairn_forecast **out) {
    cairn_forecast *forecast = calloc(1, sizeof *forecast);
    if (!forecast)
        return CAIRN_NO_HEAP("a forecast");
    cairn_books_lock();
    forecast->task = ++cairn_pager.last_task;
    forecast->earlier = last;
    if (last)
        last->later = forecast;
    last = forecast;
    cairn_books_unlock();
    *out = forecast;
    return CAIRN_OK;
}

uint64_t cairn_forecast_task(const cairn_forecast *forecast) {
    return forecast->task;
}

cairn_status cairn_forecast_keep(cairn_forecast *forecast, const cairn_buffer *buffer) {
    if (!buffer || !buffer->paged)
        return CAIRN_OK;
    CAIRN_TRY(cairn_list_add(&forecast->records, buffer->paged));
    cairn_books_lock();
    buffer->paged->references++;
    cairn_books_unlock();
    return CAIRN_OK;
}

cairn_status cairn_forecast_add(cairn_forecast *forecast, const cairn_needs *needs) {
    if (forecast->count + needs->count > forecast->capacity) {
        int64_t capacity = 2 * forecast->count + needs->count;
        cairn_visit *visits = realloc(forecast->visits, (size_t)capacity * sizeof *visits);
        if (!visits)
            return CAIRN_NO_HEAP("a forecast");
        forecast->visits = visits;
        forecast->capacity = capacity;
    }
    for (int64_t i = 0; i < needs->count; i++)
        forecast->visits[forecast->count++] =
            (cairn_visit){.part = needs->items[i].part,
                          .forecast = forecast,
                          .time = time_of(forecast, forecast->pieces),
                          .loads = needs->items[i].access & CAIRN_READ};
    forecast->pieces++;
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

void cairn_forecast_publish(cairn_forecast *forecast) {
    cairn_books_lock();
    for (; forecast->published < forecast->count; forecast->published++)
        link_visit(&forecast->visits[forecast->published]);
    move_cursor_back(forecast);
    cairn_agenda_nudge();
    cairn_books_unlock();
}

static void pass_visits(cairn_forecast *forecast, uint64_t time) {
    for (;
         forecast->passed < forecast->published && forecast->visits[forecast->passed].time <= time;
         forecast->passed++) {
        const cairn_visit *visit = &forecast->visits[forecast->passed];
        cairn_page *page = visit->part->page;
        *(visit->earlier ? &visit->earlier->later : &page->first_visit) = visit->later;
        *(visit->later ? &visit->later->earlier : &page->last_visit) = visit->earlier;
        cairn_page_set_awaited(page, false);
    }
    forecast->ready = cairn_max(forecast->ready, forecast->passed);
    cairn_agenda_nudge();
}

void cairn_forecast_pass(cairn_forecast *forecast) {
    cairn_books_lock();
    pass_visits(forecast, time_of(forecast, forecast->pieces_passed++));
    cairn_books_unlock();
}

void cairn_forecast_end(cairn_forecast *forecast) {
    if (!forecast)
        return;
    cairn_books_lock();
    pass_visits(forecast, UINT64_MAX);
    if (cursor == forecast)
        cursor = forecast->later;
    if (forecast->earlier)
        forecast->earlier->later = forecast->later;
    *(forecast->later ? &forecast->later->earlier : &last) = forecast->earlier;
    for (int i = 0; i < forecast->records.count; i++)
        cairn_record_drop(forecast->records.items[i]);
    cairn_books_unlock();
    cairn_list_clear(&forecast->records, NULL);
    free(forecast->visits);
    free(forecast);
}
