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
    _Atomic int64_t paused_at; /* 0 unless its work is paused; see cairn_timeline_pause */
    char pause_message[CAIRN_MESSAGE_SIZE];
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

/* Work that cannot go on yet, such as while a store is down, pauses and keeps trying. The thread
 * that runs it calls this after each failed try, with this thread's message as the cause. Waits
 * that began by the time `at` then fail. Later ones see what the next try brings. */
void cairn_timeline_pause(cairn_timeline *timeline, int64_t at);
void cairn_timeline_resume(cairn_timeline *timeline);

/* For work that is waiting for another timeline's: makes it paused just if that is. */
void cairn_timeline_share_pause(cairn_timeline *timeline, cairn_timeline *other);

/* Gives CAIRN_SYSTEM_ERROR if a wait that began at this time is to fail. */
cairn_status cairn_timeline_check_pause(cairn_timeline *timeline, int64_t began);

/* The deadline of a wait's next stretch, after which it looks for a pause. */
int64_t cairn_next_pause_check(void);

/* False if the deadline came first. It takes no notice of a pause. */
bool cairn_timeline_wait_until(cairn_timeline *timeline, uint64_t ticket, int64_t deadline);

/* Fails only by a pause. */
cairn_status cairn_timeline_wait(cairn_timeline *timeline, uint64_t ticket);

/* Waits for all work issued so far, on every timeline. Fails only by a pause. */
cairn_status cairn_timelines_wait(void);

/* The same, unless this thread's interrupt check ends it. The caller holds no lock. */
cairn_status cairn_timelines_await(void);

/* For what can be put off: gives false at once if any work is paused. */
bool cairn_timelines_try_wait(void);

bool cairn_timelines_are_idle(void);

#endif
