#include "memory/pager/io_threads.h"

#include "base/os.h"
#include "memory/pager/access_plan.h"
#include "memory/pager/copies.h"
#include "memory/pager/frames.h"
#include "memory/pager/loads.h"
#include "memory/pager/prefetch_queue.h"

/* They mostly wait for a disk or a peer, which reach full speed only with several requests at
 * once. */
enum { IO_THREADS = 3 };

/* A failed load is ignored: the op tries again, and reports it. False if no frame was free. */
static bool fetch(const cairn_visit visit) {
    cairn_part *part = visit.part;
    cairn_page *page = part->page;
    uint64_t task = cairn_access_plan_task(visit.access_plan);
    cairn_prefetch_skip();
    if (page->is_busy || part->owner->is_moving)
        return true;
    part->owner->references++;
    cairn_page_set_busy(page, true);
    if (page->frame == CAIRN_NO_FRAME) {
        cairn_page_set_awaited(page, page->holds == 0);
        if (cairn_take_frame(page, task, visit.time) != CAIRN_OK)
            cairn_prefetch_revisit(page);
    }
    bool has_frame = page->frame != CAIRN_NO_FRAME;
    bool is_early = page->holds == 0;
    if (has_frame)
        cairn_prefetch_nudge();
    const bool loads = has_frame && cairn_part_lacks(part, visit.loads);
    const uint64_t size = loads ? cairn_bytes_to_load(part, visit.loads) : 0;
    if (loads && cairn_load_part(part, visit.loads, task) == CAIRN_OK) {
        cairn_pager.counts[CAIRN_BYTES_PREFETCHED] += is_early ? size : 0;
        cairn_prefetch_revisit(
            page); /* for its other parts, which were skipped while it was busy */
    }
    if (!has_frame || !page->first_visit)
        cairn_page_set_awaited(page, false);
    cairn_page_set_busy(page, false);
    cairn_record_drop(part->owner);
    return has_frame;
}

static bool do_some_work(void) {
    static uint64_t failed_to_shed;
    if (cairn_pager.dead_extents) {
        cairn_release_dead_extents();
        return true;
    }
    const cairn_visit *visit = cairn_prefetch_next();
    if (visit)
        return fetch(*visit);
    uint64_t task = cairn_pager.last_task;
    if (cairn_pager.frames.count > cairn_pager.frame_limit && task != failed_to_shed &&
        cairn_shed_frames(task) != CAIRN_OK)
        failed_to_shed = task;
    return false;
}

static void *work(void *unused) {
    (void)unused;
    cairn_page_table_lock();
    for (;;)
        if (!do_some_work() && !cairn_pager.dead_extents)
            pthread_cond_wait(&cairn_pager.work, &cairn_pager.lock);
    return NULL;
}

cairn_status cairn_start_io_threads(void) {
    static int started;
    for (; started < IO_THREADS; started++)
        CAIRN_TRY(cairn_os_start_thread("cairn-mover", work, NULL));
    return CAIRN_OK;
}
