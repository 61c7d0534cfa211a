/* A stream that waits for an external event is held. Its later work stays in a backlog, outside the
 * ring, which other streams share. One lock guards all backlogs, and whatever their work waits for.
 */
#ifndef CAIRN_STREAM_BACKLOG_H
#define CAIRN_STREAM_BACKLOG_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/status.h"

/* Work from a backlog has no caller to run in, so it is queued whatever the queue mode is. */
enum { CAIRN_BACKLOG_MODE = 1 };

/* Each kind of work extends this header. */
typedef struct cairn_deferred {
    /* Queues what it can, with the lock held, and leaves any failure in the stream's error slot.
     * False if some must go on waiting. Otherwise it has let go of all it held, and is freed. */
    bool (*advance)(struct cairn_deferred *work);
    struct cairn_deferred *next;
} cairn_deferred;

/* Zero is its initial state. */
typedef struct cairn_backlog {
    _Atomic(cairn_deferred *) first;
    cairn_deferred *last;
    struct cairn_backlog *next; /* among those that have work */
} cairn_backlog;

void cairn_backlogs_lock(void);

/* First advances all the work that can go on. */
void cairn_backlogs_unlock(void);

bool cairn_backlogs_are_locked_here(void);

/* With the lock: says that something which work may be waiting for has changed. */
void cairn_backlogs_note_change(void);

/* False for the thread that is advancing the work. */
static inline bool cairn_backlog_holds(cairn_backlog *backlog) {
    return atomic_load(&backlog->first) && !cairn_backlogs_are_locked_here();
}

/* Takes the work over, which is from malloc. It advances at once if nothing is before it. */
void cairn_backlog_add(cairn_backlog *backlog, cairn_deferred *work);

/* Waits for another thread to release the stream, and fails if none does. */
cairn_status cairn_backlog_await_release(cairn_backlog *backlog);

static inline cairn_status cairn_backlog_await(cairn_backlog *backlog) {
    return cairn_backlog_holds(backlog) ? cairn_backlog_await_release(backlog) : CAIRN_OK;
}

#endif
