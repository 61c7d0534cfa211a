/* A buffer's poison: the record of which of its bytes come from an op that failed. */
#ifndef CAIRN_IR_POISON_H
#define CAIRN_IR_POISON_H

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

/* An exact set of a buffer's bytes. It starts empty, as {.size = the buffer's}, and has a bitmap
 * only once it is neither empty nor full. */
typedef struct cairn_byteset {
    int64_t size, count;
    /* A byte is a member if its bit differs from `is_inverted`. So a set that is nearly empty or
     * nearly full touches few of the bitmap's pages. */
    bool is_inverted;
    uint64_t *bits;
} cairn_byteset;

typedef struct cairn_poison {
    cairn_byteset bytes;
    char cause[CAIRN_MESSAGE_SIZE];
} cairn_poison;

/* Shared by the buffers for which there was no memory for a record. It covers every byte. */
extern cairn_poison cairn_unrecorded_poison;

/* Takes NULL and the shared record too. */
void cairn_poison_free(cairn_poison *poison);

#endif
