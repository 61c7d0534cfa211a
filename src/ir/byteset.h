/* An exact set of a buffer's bytes. It is a bitmap, which is made only once the set is neither
 * empty nor full. */
#ifndef CAIRN_IR_BYTESET_H
#define CAIRN_IR_BYTESET_H

#include "ir/view.h"

/* Starts empty, as {.size = the buffer's}. */
typedef struct cairn_byteset {
    int64_t size, count;
    /* A byte is a member if its bit differs from `is_inverted`. So a set that is nearly empty or
     * nearly full touches few of the bitmap's pages. */
    bool is_inverted;
    uint64_t *bits;
} cairn_byteset;

typedef enum cairn_coverage {
    CAIRN_COVERS_NONE,
    CAIRN_COVERS_SOME,
    CAIRN_COVERS_ALL
} cairn_coverage;

/* How many of the view's bytes are members. An empty view has none. */
cairn_coverage cairn_byteset_covers(const cairn_byteset *set, const cairn_tensor *view);

/* With no memory for the bitmap, adding adds every byte, and removing removes none. */
void cairn_byteset_add(cairn_byteset *set, const cairn_tensor *view);
void cairn_byteset_remove(cairn_byteset *set, const cairn_tensor *view);

void cairn_byteset_clear(cairn_byteset *set);

#endif
