#include "sanitizer/freed.h"

#include "base/heap.h"

/* Every write goes through the list. A use leaves it when the host has waited for it, so it fills
 * only if that many blocks lie idle meanwhile. The oldest then go, but a missing record_stream
 * last. */
enum { MOST_FREED = 256 };

typedef struct freed_use {
    cairn_op_use use; /* with a hold on its site */
    const cairn_strand *home;
    uintptr_t begin, end; /* of the buffer */
    uint64_t number;
    bool lacks_record_stream; /* even its home's next op may run beside it */
} freed_use;

static freed_use uses[MOST_FREED];
static int count;
static uint64_t freed_count;

uint64_t cairn_freed_count(void) {
    return freed_count;
}

static void remove_use(int index) {
    cairn_call_site_drop(uses[index].use.site);
    for (count--; index < count; index++)
        uses[index] = uses[index + 1];
}

static bool supersedes(const freed_use *next, const freed_use *past) {
    return next->home == past->home && next->use.site->strand == past->use.site->strand &&
           next->use.site->epoch >= past->use.site->epoch && next->begin <= past->begin &&
           past->end <= next->end && next->lacks_record_stream >= past->lacks_record_stream;
}

static void add_use(const freed_use *next) {
    for (int i = count - 1; i >= 0; i--)
        if (supersedes(next, &uses[i]) || cairn_precedes(uses[i].use.site, cairn_host_clock()))
            remove_use(i);
    if (count == MOST_FREED) {
        int oldest = 0;
        while (oldest < count && uses[oldest].lacks_record_stream)
            oldest++;
        remove_use(oldest % count);
    }
    next->use.site->holds++;
    uses[count++] = *next;
}

/* The allocator waits for the recorded streams, and a process group records its own. */
static bool ends_before_reuse(const cairn_history *history, const cairn_call_site *site) {
    for (int i = 0; i < history->recorded.count; i++)
        if (cairn_precedes(site, &((cairn_strand *)history->recorded.items[i])->clock))
            return true;
    return !site->strand->stream || cairn_precedes(site, cairn_host_clock());
}

void cairn_freed_add(const cairn_history *history) {
    const uintptr_t begin = (uintptr_t)history->buffer->data;
    freed_count++;
    for (int i = 0; history->home && i < history->count; i++) {
        const cairn_op_use *use = &history->uses[i].use;
        if (use->site->capture == history->capture && !ends_before_reuse(history, use->site))
            add_use(&(freed_use){*use, history->home, begin, begin + history->buffer->size,
                                 freed_count, !cairn_precedes(use->site, &history->home->clock)});
    }
}

static bool may_be_reused_for(const freed_use *freed, const cairn_history *history,
                              const cairn_tensor *view) {
    if (freed->home != history->home || freed->number > history->birth)
        return false;
    const uintptr_t data = (uintptr_t)history->buffer->data;
    const cairn_extent extent = cairn_view_extent(view);
    const int64_t room = cairn_round_up((int64_t)(freed->end - freed->begin), CAIRN_BLOCK_UNIT);
    return (freed->lacks_record_stream && (int64_t)history->buffer->size <= room) ||
           (data + (size_t)extent.begin < freed->end && freed->begin < data + (size_t)extent.end);
}

cairn_status cairn_freed_check(const cairn_history *history, const cairn_op_use *write,
                               const cairn_tensor *view) {
    for (int i = count - 1; i >= 0; i--) {
        const freed_use *freed = &uses[i];
        if (!cairn_may_run_beside(freed->use.site, write->site->strand) ||
            !may_be_reused_for(freed, history, view))
            continue;
        cairn_status status =
            cairn_report_reuse(write, view, &freed->use, freed->lacks_record_stream);
        if (freed->lacks_record_stream)
            remove_use(i);
        return status;
    }
    return CAIRN_OK;
}
