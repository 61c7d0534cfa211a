/* A timeline counts finished work, so that lower layers can wait without knowing streams. */
#ifndef CAIRN_IR_TIMELINE_H
#define CAIRN_IR_TIMELINE_H

#include "base/arith.h"
#include "base/signal.h"
#include "base/status.h"

/* Work gets the tickets 1, 2, 3 and so on, and finishes in that order. Timelines are never freed.
 * The submitting and the running thread each write a cache line of their own. */
typedef struct cairn_timeline {
    _Alignas(CAIRN_CACHE_LINE) _Atomic uint64_t issued;
    _Alignas(CAIRN_CACHE_LINE) _Atomic uint64_t done;
    _Atomic uint64_t wanted; /* the first ticket that a waiter needs */
    cairn_signal progress;
    struct cairn_timeline *next;
} cairn_timeline;

typedef struct cairn_point {
    cairn_timeline *timeline;
    uint64_t ticket;
} cairn_point;

/* Starts a zeroed timeline, and adds it to the list of all. */
void cairn_timeline_start(cairn_timeline *timeline);

/* The head of that list, which may be walked with no lock. */
cairn_timeline *cairn_timelines(void);

static inline bool cairn_timeline_reached(cairn_timeline *timeline, uint64_t ticket) {
    return atomic_load(&timeline->done) >= ticket;
}

void cairn_timeline_finish(cairn_timeline *timeline, uint64_t ticket);
void cairn_timeline_wait(cairn_timeline *timeline, uint64_t ticket);

/* False if the deadline came first. */
bool cairn_timeline_wait_until(cairn_timeline *timeline, uint64_t ticket, int64_t deadline);

/* Waits for all work issued so far, on every timeline. */
void cairn_timelines_wait(void);

/* The same, unless this thread's interrupt check ends it. The caller holds no lock. */
cairn_status cairn_timelines_await(void);

bool cairn_timelines_are_idle(void);

#endif
