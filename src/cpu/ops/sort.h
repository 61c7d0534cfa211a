/* A stable sort of keys with their positions. */
#ifndef CAIRN_CPU_OPS_SORT_H
#define CAIRN_CPU_OPS_SORT_H

#include <stdint.h>

typedef struct cairn_sort_item {
    uint64_t key;
    int64_t position;
} cairn_sort_item;

/* `spare` has room for `count` items too. */
void cairn_sort_items(cairn_sort_item *items, cairn_sort_item *spare, int64_t count);

#endif
