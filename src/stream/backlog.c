#include "stream/backlog.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/os.h"
#include "base/process.h"
#include "base/signal.h"
#include "ir/timeline.h"

/* Long enough for another thread's update that first has to compile a kernel. */
enum { PATIENCE_SECONDS = 10 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_locked_here;
static cairn_backlog *held;
static bool has_changed;
static cairn_signal released;

void cairn_backlogs_lock(void) {
    pthread_mutex_lock(&lock);
    is_locked_here = true;
}

bool cairn_backlogs_are_locked_here(void) {
    return is_locked_here;
}

void cairn_backlogs_note_change(void) {
    has_changed = true;
}

/* Work stays first until it is all queued, so that no other thread's can overtake it. */
static bool try_emptying(cairn_backlog *backlog) {
    for (cairn_deferred *work = atomic_load(&backlog->first); work;) {
        if (!work->advance(work))
            return false;
        cairn_deferred *next = work->next;
        atomic_store(&backlog->first, next);
        free(work);
        work = next;
    }
    cairn_signal_notify(&released);
    return true;
}

void cairn_backlogs_unlock(void) {
    while (has_changed) {
        has_changed = false;
        for (cairn_backlog **link = &held; *link;) {
            if (try_emptying(*link))
                *link = (*link)->next;
            else
                link = &(*link)->next;
        }
    }
    is_locked_here = false;
    pthread_mutex_unlock(&lock);
}

void cairn_backlog_add(cairn_backlog *backlog, cairn_deferred *work) {
    cairn_backlogs_lock();
    work->next = NULL;
    if (atomic_load(&backlog->first)) {
        backlog->last->next = work;
    } else {
        atomic_store(&backlog->first, work);
        backlog->next = held;
        held = backlog;
        has_changed = true;
    }
    backlog->last = work;
    cairn_backlogs_unlock();
}

static bool is_empty(void *backlog) {
    return !atomic_load(&((cairn_backlog *)backlog)->first);
}

cairn_status cairn_backlog_await_release(cairn_backlog *backlog) {
    const int64_t deadline = cairn_os_now_ns() + (int64_t)PATIENCE_SECONDS * 1000000000;
    for (;;) {
        /* Taking the lock also waits for a thread that is only slow to queue the work. */
        cairn_backlogs_lock();
        has_changed = true;
        cairn_backlogs_unlock();
        if (!is_empty(backlog) && cairn_has_passed(deadline))
            return CAIRN_FAIL(CAIRN_BAD_STATE,
                              "This stream waits for an ExternalEvent that nothing has recorded in "
                              "%d seconds; a card would hang here. Record the event on another "
                              "stream, and this one's work goes on",
                              PATIENCE_SECONDS);
        if (cairn_signal_await_until(&released, is_empty, backlog, 0, cairn_next_pause_check()))
            return CAIRN_OK;
        CAIRN_TRY(cairn_check_for_interrupt());
    }
}
