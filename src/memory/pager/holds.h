/* A **hold** brings a working set into RAM, and keeps it from eviction while something uses
 * it. */
#ifndef CAIRN_MEMORY_PAGER_HOLDS_H
#define CAIRN_MEMORY_PAGER_HOLDS_H

#include "ir/timeline.h"
#include "memory/pager/working_set.h"

typedef struct cairn_residency_policy {
    const char *name;
    uint64_t task;
    /* If no frame can be freed, go past the budget, and keep the failure in `deferred_error`.
     * That is for work whose failure would lose data. */
    bool may_overrun;
    /* If a store fails such work, this timeline pauses until the store is back. It is NULL
     * except on the queue's own thread, since pausing any other would block a caller. */
    cairn_timeline *timeline;
    bool has_paused;
    int failed_tier; /* of the latest fetch */
    cairn_status deferred_error;
    char message[CAIRN_MESSAGE_SIZE];
} cairn_residency_policy;

/* Holds the whole set, or none of it. A thread has one hold at a time, so holds cannot
 * deadlock. */
cairn_status cairn_hold(const cairn_working_set *set, cairn_residency_policy *policy);
void cairn_release(const cairn_working_set *set);

/* How many of the set's pages are not pinned. */
int64_t cairn_unpinned_pages(const cairn_working_set *set);

/* Says that values have chosen the set's parts, as a router chooses experts. */
void cairn_note_chosen(const cairn_working_set *set);

/* For bytes that are about to be overwritten: forgets the parts wholly within the extent that are
 * outside RAM. False if there were none. */
bool cairn_discard(const cairn_buffer *buffer, cairn_extent extent);

/* As cairn_hold and cairn_release, for a caller that has the pager's lock. Other holds do not
 * wait for such a hold to end, so it may last. */
cairn_status cairn_bring_in(const cairn_working_set *set, cairn_residency_policy *policy);
void cairn_let_go(const cairn_working_set *set);

#endif
