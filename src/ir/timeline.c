#include "ir/timeline.h"

#include <pthread.h>
#include <stdio.h>

#include "base/os.h"
#include "base/process.h"

enum {
    /* About what a sleep and a wake-up cost. */
    WAIT_SPIN_NS = 30000,
    /* As often as a thread's interrupt check is promised to run. */
    PAUSE_CHECK_NS = 50000000
};

static _Atomic(cairn_timeline *) timelines;
static pthread_mutex_t message_lock = PTHREAD_MUTEX_INITIALIZER;

void cairn_timeline_start(cairn_timeline *timeline) {
    atomic_store(&timeline->wanted, UINT64_MAX);
    timeline->next = atomic_load(&timelines);
    while (!atomic_compare_exchange_weak(&timelines, &timeline->next, timeline)) {
    }
}

cairn_timeline *cairn_timelines(void) {
    return atomic_load(&timelines);
}

void cairn_timeline_finish(cairn_timeline *timeline, uint64_t ticket) {
    atomic_store(&timeline->done, ticket);
    if (ticket >= atomic_load(&timeline->wanted)) {
        /* Every waiter wakes, and those that need a later ticket ask again. */
        atomic_store(&timeline->wanted, UINT64_MAX);
        cairn_signal_notify(&timeline->progress);
    }
}

static bool ask_and_look(void *context) {
    const cairn_point *asked = context;
    uint64_t wanted = atomic_load(&asked->timeline->wanted);
    while (asked->ticket < wanted &&
           !atomic_compare_exchange_weak(&asked->timeline->wanted, &wanted, asked->ticket)) {
    }
    return cairn_timeline_reached(asked->timeline, asked->ticket);
}

bool cairn_timeline_wait_until(cairn_timeline *timeline, uint64_t ticket, int64_t deadline) {
    cairn_point asked = {timeline, ticket};
    return cairn_timeline_reached(timeline, ticket) ||
           cairn_signal_await_until(&timeline->progress, ask_and_look, &asked, WAIT_SPIN_NS,
                                    deadline);
}

void cairn_timeline_pause(cairn_timeline *timeline, int64_t at) {
    pthread_mutex_lock(&message_lock);
    snprintf(timeline->pause_message, sizeof timeline->pause_message, "%s", cairn_last_error());
    atomic_store(&timeline->paused_at, at);
    pthread_mutex_unlock(&message_lock);
}

void cairn_timeline_resume(cairn_timeline *timeline) {
    atomic_store(&timeline->paused_at, 0);
}

static cairn_status report_pause(const cairn_timeline *timeline) {
    pthread_mutex_lock(&message_lock);
    cairn_set_error("%s", timeline->pause_message);
    pthread_mutex_unlock(&message_lock);
    return CAIRN_SYSTEM_ERROR;
}

void cairn_timeline_share_pause(cairn_timeline *timeline, cairn_timeline *other) {
    int64_t at = atomic_load(&other->paused_at);
    report_pause(other);
    cairn_timeline_pause(timeline, at);
}

cairn_status cairn_timeline_check_pause(cairn_timeline *timeline, int64_t began) {
    return atomic_load(&timeline->paused_at) >= began ? report_pause(timeline) : CAIRN_OK;
}

int64_t cairn_next_pause_check(void) {
    return cairn_os_now_ns() + PAUSE_CHECK_NS;
}

static cairn_status wait_for(cairn_timeline *timeline, uint64_t ticket, bool may_interrupt) {
    if (cairn_timeline_reached(timeline, ticket))
        return CAIRN_OK;
    int64_t began = cairn_os_now_ns();
    while (!cairn_timeline_wait_until(timeline, ticket, cairn_next_pause_check())) {
        CAIRN_TRY(cairn_timeline_check_pause(timeline, began));
        CAIRN_TRY(may_interrupt ? cairn_check_for_interrupt() : CAIRN_OK);
    }
    return CAIRN_OK;
}

cairn_status cairn_timeline_wait(cairn_timeline *timeline, uint64_t ticket) {
    return wait_for(timeline, ticket, false);
}

static cairn_status wait_for_all(bool may_interrupt) {
    for (cairn_timeline *timeline = cairn_timelines(); timeline; timeline = timeline->next)
        CAIRN_TRY(wait_for(timeline, atomic_load(&timeline->issued), may_interrupt));
    return CAIRN_OK;
}

cairn_status cairn_timelines_wait(void) {
    return wait_for_all(false);
}

cairn_status cairn_timelines_await(void) {
    return wait_for_all(true);
}

bool cairn_timelines_try_wait(void) {
    for (cairn_timeline *timeline = cairn_timelines(); timeline; timeline = timeline->next)
        if (atomic_load(&timeline->paused_at) != 0)
            return false;
    return wait_for_all(false) == CAIRN_OK;
}

bool cairn_timelines_are_idle(void) {
    cairn_timeline *timeline = cairn_timelines();
    while (timeline && cairn_timeline_reached(timeline, atomic_load(&timeline->issued)))
        timeline = timeline->next;
    return !timeline;
}
