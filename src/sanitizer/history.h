/* A buffer's uses that later ones may still race with. All of this needs the sanitizer's lock. */
#ifndef CAIRN_SANITIZER_HISTORY_H
#define CAIRN_SANITIZER_HISTORY_H

#include "base/list.h"
#include "ir/byteset.h"
#include "sanitizer/report.h"

typedef struct cairn_past_use {
    cairn_op_use use; /* with a hold on its site */
    cairn_tensor view;
    cairn_extent extent;
    /* A summary stands for many uses, of which `use` is the first, and has this in place of a
     * view. */
    cairn_byteset *bytes;
} cairn_past_use;

typedef struct cairn_history {
    cairn_buffer *buffer;
    const cairn_strand *home; /* that allocated it, or NULL if that is not known */
    uint64_t capture;         /* that allocated it, or 0 */
    uint64_t birth;           /* what cairn_freed_count gave then */
    cairn_list recorded;      /* the strands that were given to record_stream */
    cairn_past_use *uses;     /* the oldest first */
    int count, capacity;
    struct cairn_history *next_pinned;
} cairn_history;

/* The latest use that shares a byte with `view`, that nothing orders before the strand's next op,
 * and that makes one of the two a write. NULL if there is none. */
const cairn_past_use *cairn_history_find_race(const cairn_history *history,
                                              const cairn_strand *strand, const cairn_tensor *view,
                                              bool writes);

/* Adds a use that races with none, and drops those that it makes redundant. */
cairn_status cairn_history_add(cairn_history *history, const cairn_op_use *use,
                               const cairn_tensor *view);

void cairn_history_destroy(cairn_history *history);

#endif
