/* Adding views to a set of bytes, removing them, and asking how much of one is in it. */
#ifndef CAIRN_IR_BYTESET_H
#define CAIRN_IR_BYTESET_H

#include "ir/poison.h"
#include "ir/view.h"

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

#endif
