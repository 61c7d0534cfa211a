/* A stable sort of keys with their positions. */
#ifndef CAIRN_CPU_OPS_SORT_H
#define CAIRN_CPU_OPS_SORT_H

#include "cpu/ops/line.h"

typedef struct cairn_sort_item {
    uint64_t key;
    int64_t position;
} cairn_sort_item;

/* `spare` has room for `count` items too. */
void cairn_sort_items(cairn_sort_item *items, cairn_sort_item *spare, int64_t count);

typedef struct cairn_sort_order {
    bool descending;
    int64_t wanted, capacity; /* the items to keep, and those that are held at once */
} cairn_sort_order;

static inline int64_t cairn_selection_capacity(int64_t length, int64_t wanted) {
    return cairn_min(length, 2 * (wanted + STRIP));
}

/* The best items of a line so far. Whenever their array fills up, only the wanted ones are kept,
 * and from then on an item is added only if it beats the worst of those. */
typedef struct cairn_selection {
    int64_t held;
    bool is_bounded;
    uint64_t bound;
} cairn_selection;

/* Takes in a range of the line, and after its last element sorts the items. `items` has room for
 * twice the capacity. */
cairn_selection cairn_select_items(const line *input, int64_t begin, int64_t end,
                                   cairn_sort_order order, cairn_sort_item *items,
                                   cairn_selection best);

/* Each fills its output from the first items. */
void cairn_write_indices(const line *indices, const cairn_sort_item *items);
void cairn_write_values(const line *input, const line *values, const cairn_sort_item *items);

#endif
