#include "sanitizer/history.h"

#include "ir/footprint.h"

/* Every use of a buffer goes through its list. Past this length, which takes as many distinct views
 * with no wait on the host, the older half is folded into summaries. */
enum { MOST_USES = 256 };

/* Each takes up to an eighth of the buffer's size. Past this count, uses from different epochs
 * share one under the earlier epoch. That can miss a race, but never invents one. */
enum { MOST_SUMMARIES = 8 };

/* False if there is no memory for the bitmap, where a set would take every byte. */
static bool add_exactly(cairn_byteset *set, const cairn_tensor *view) {
    bool was_full = set->count == set->size;
    cairn_byteset_add(set, view);
    if (was_full || set->bits || cairn_view_fills_buffer(view))
        return true;
    cairn_sanitizer_out_of_memory();
    return false;
}

static bool share_a_byte(const cairn_past_use *past, const cairn_tensor *view) {
    if (past->bytes)
        return cairn_byteset_covers(past->bytes, view) != CAIRN_COVERS_NONE;
    if (!cairn_views_may_meet(&past->view, view))
        return false;
    if (cairn_footprint_of(&past->view).rank == 0 && cairn_footprint_of(view).rank == 0)
        return true;
    cairn_byteset set = {.size = (int64_t)view->buffer->size};
    bool do_share =
        add_exactly(&set, &past->view) && cairn_byteset_covers(&set, view) != CAIRN_COVERS_NONE;
    free(set.bits);
    return do_share;
}

const cairn_past_use *cairn_history_find_race(const cairn_history *history,
                                              const cairn_strand *strand, const cairn_tensor *view,
                                              bool writes) {
    for (int i = history->count - 1; i >= 0; i--) {
        const cairn_past_use *past = &history->uses[i];
        if ((writes || past->use.writes) && cairn_may_run_beside(past->use.site, strand) &&
            share_a_byte(past, view))
            return past;
    }
    return NULL;
}

static void forget(cairn_past_use *past) {
    cairn_call_site_drop(past->use.site);
    if (past->bytes)
        free(past->bytes->bits);
    free(past->bytes);
}

/* Whether whatever races with `past` races with `next` too. */
static bool supersedes(const cairn_past_use *next, bool is_solid, const cairn_past_use *past) {
    const cairn_call_site *site = next->use.site;
    return (next->use.writes || !past->use.writes) && past->use.site->capture == site->capture &&
           next->extent.begin <= past->extent.begin && past->extent.end <= next->extent.end &&
           cairn_precedes(past->use.site, &site->strand->clock) &&
           (is_solid || (!past->bytes && cairn_same_shape(&next->view, &past->view) &&
                         cairn_views_coincide(&next->view, &past->view)));
}

/* Among the first `count` uses. NULL if `past` should start a summary of its own. */
static cairn_past_use *summary_for(cairn_history *history, int count, const cairn_past_use *past) {
    const cairn_call_site *site = past->use.site;
    for (int i = count - 1; i >= 0; i--) {
        const cairn_op_use *first = &history->uses[i].use;
        if (first->site->strand == site->strand && first->writes == past->use.writes &&
            (first->site->epoch == site->epoch || count >= MOST_SUMMARIES))
            return &history->uses[i];
    }
    return NULL;
}

static void fold_older_half(cairn_history *history) {
    const int64_t size = (int64_t)history->buffer->size;
    int kept = 0;
    int i = 0;
    for (; i < history->count - MOST_USES / 2; i++) {
        cairn_past_use past = history->uses[i];
        cairn_past_use *summary = past.bytes ? NULL : summary_for(history, kept, &past);
        if (summary) {
            add_exactly(summary->bytes, &past.view);
            forget(&past);
            continue;
        }
        if (!past.bytes) {
            past.bytes = malloc(sizeof *past.bytes);
            if (!past.bytes)
                break;
            *past.bytes = (cairn_byteset){.size = size};
            past.extent = (cairn_extent){0, size};
            add_exactly(past.bytes, &past.view);
        }
        history->uses[kept++] = past;
    }
    while (i < history->count)
        history->uses[kept++] = history->uses[i++];
    history->count = kept;
}

cairn_status cairn_history_add(cairn_history *history, const cairn_op_use *use,
                               const cairn_tensor *view) {
    const cairn_footprint print = cairn_footprint_of(view);
    const cairn_past_use next = {*use, *view, print.extent, NULL};
    int kept = 0;
    for (int i = 0; i < history->count; i++) {
        cairn_past_use *past = &history->uses[i];
        if (cairn_precedes(past->use.site, cairn_host_clock()) ||
            supersedes(&next, print.rank == 0, past))
            forget(past);
        else if (kept++ != i)
            history->uses[kept - 1] = *past;
    }
    history->count = kept;
    if (kept >= MOST_USES)
        fold_older_half(history);
    CAIRN_TRY(CAIRN_RESERVE(history->uses, history->capacity, history->count + 1));
    use->site->holds++;
    history->uses[history->count++] = next;
    return CAIRN_OK;
}

void cairn_history_destroy(cairn_history *history) {
    for (int i = 0; i < history->count; i++)
        forget(&history->uses[i]);
    cairn_list_clear(&history->recorded, NULL);
    free(history->uses);
    free(history);
}
