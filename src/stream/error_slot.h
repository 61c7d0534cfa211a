/* Where queued work leaves an error for a later call to report. Safe from any thread. */
#ifndef CAIRN_STREAM_ERROR_SLOT_H
#define CAIRN_STREAM_ERROR_SLOT_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/message.h"
#include "base/status.h"

/* Holds the first error since the last was reported. */
typedef struct cairn_error_slot {
    _Atomic cairn_status status;
    pthread_mutex_t lock; /* guards the rest */
    bool is_notice;
    char message[CAIRN_LONGEST_MESSAGE];
} cairn_error_slot;

/* Keeps `status`, with this thread's message. */
void cairn_keep_error(cairn_error_slot *slot, cairn_status status);

static inline void cairn_keep_any_error(cairn_error_slot *slot, cairn_status status) {
    if (status != CAIRN_OK)
        cairn_keep_error(slot, status);
}

/* The same for trouble that lost nothing. Only a wait reports a notice, so that it cannot stop a
 * program half way through launching a step. An error takes its place. */
void cairn_keep_notice(cairn_error_slot *slot, cairn_status status);
void cairn_drop_notice(cairn_error_slot *slot);

/* The first is for a wait. The second is for a launch, and leaves a notice where it is. */
cairn_status cairn_take_error_or_notice(cairn_error_slot *slot);
cairn_status cairn_take_error(cairn_error_slot *slot);

#endif
