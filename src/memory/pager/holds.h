/* Bringing parts into RAM, and keeping them there while something touches them. */
#ifndef CAIRN_MEMORY_PAGER_HOLDS_H
#define CAIRN_MEMORY_PAGER_HOLDS_H

#include "ir/timeline.h"
#include "memory/pager/working_set.h"

typedef struct cairn_residency_policy {
    const char *name;
    uint64_t task;
    /* If no frame can be freed, go past the budget, and keep the failure as a deferred_error. That
     * is for work whose failure would lose data. */
    bool may_overrun;
    /* If a store fails such work, it pauses this timeline until the store is back. It is NULL
     * unless this thread is the queue's own, which no caller is waiting to have back. */
    cairn_timeline *timeline;
    bool has_paused;
    int failed_tier; /* of the latest fetch */
    cairn_status deferred_error;
    char message[CAIRN_MESSAGE_SIZE];
} cairn_residency_policy;

/* All or nothing. A thread has one hold at a time, so holders cannot wait for each other. */
cairn_status cairn_hold(const cairn_working_set *needs, cairn_residency_policy *policy);
void cairn_release(const cairn_working_set *needs);

/* How many of the pages take room that pins have not already taken. */
int64_t cairn_unpinned_pages(const cairn_working_set *needs);

/* For bytes that are about to be overwritten: forgets the parts wholly within the extent that are
 * outside RAM. False if there were none. */
bool cairn_discard(const cairn_buffer *buffer, cairn_extent extent);

/* The same as the first two, with the pager's lock, for a hold that may last. */
cairn_status cairn_bring_in(const cairn_working_set *needs, cairn_residency_policy *policy);
void cairn_let_go(const cairn_working_set *needs);

#endif
