#include "ir/timeline.h"

#include <stddef.h>

#include "base/os.h"
#include "base/process.h"

/* About what a sleep and a wake-up cost. */
enum { WAIT_SPIN_NS = 30000 };

static _Atomic(cairn_timeline *) timelines;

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

void cairn_timeline_wait(cairn_timeline *timeline, uint64_t ticket) {
    cairn_timeline_wait_until(timeline, ticket, CAIRN_NEVER);
}

void cairn_timelines_wait(void) {
    for (cairn_timeline *timeline = cairn_timelines(); timeline; timeline = timeline->next)
        cairn_timeline_wait(timeline, atomic_load(&timeline->issued));
}

cairn_status cairn_timelines_await(void) {
    for (cairn_timeline *timeline = cairn_timelines(); timeline; timeline = timeline->next) {
        uint64_t ticket = atomic_load(&timeline->issued);
        while (!cairn_timeline_wait_until(timeline, ticket, cairn_next_interrupt_check()))
            CAIRN_TRY(cairn_check_for_interrupt());
    }
    return CAIRN_OK;
}

bool cairn_timelines_are_idle(void) {
    cairn_timeline *timeline = cairn_timelines();
    while (timeline && cairn_timeline_reached(timeline, atomic_load(&timeline->issued)))
        timeline = timeline->next;
    return !timeline;
}
