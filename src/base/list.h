/* Growing arrays, and lists of pointers. */
#ifndef CAIRN_BASE_LIST_H
#define CAIRN_BASE_LIST_H

#include <limits.h>
#include <stdint.h>
#include <stdlib.h>

#include "base/status.h"

/* Makes an array from malloc, and its int capacity, hold at least `needed` items. */
#define CAIRN_RESERVE(items, capacity, needed)                                                     \
    cairn_reserve(&(items), &(capacity), needed, sizeof(*(items)))

static inline cairn_status cairn_reserve(void *items, int *capacity, int64_t needed, size_t size) {
    if (needed <= *capacity)
        return CAIRN_OK;
    void *grown =
        needed < INT_MAX / 4 ? realloc(*(void **)items, (size_t)(2 * needed + 6) * size) : NULL;
    if (!grown)
        return CAIRN_NO_HEAP("a list");
    *(void **)items = grown;
    *capacity = (int)(2 * needed + 6);
    return CAIRN_OK;
}

/* Zero is its initial state. */
typedef struct cairn_list {
    int count, capacity;
    void **items;
} cairn_list;

static inline cairn_status cairn_list_add(cairn_list *list, void *item) {
    CAIRN_TRY(CAIRN_RESERVE(list->items, list->capacity, list->count + 1));
    list->items[list->count++] = item;
    return CAIRN_OK;
}

/* Adds an item fresh from malloc, which is NULL if that failed. On failure the item is freed. */
static inline cairn_status cairn_list_adopt(cairn_list *list, void *item) {
    cairn_status status = item ? cairn_list_add(list, item) : CAIRN_NO_HEAP("a list's item");
    if (status != CAIRN_OK)
        free(item);
    return status;
}

/* Closes the gaps that items set to NULL have left. */
static inline void cairn_list_compact(cairn_list *list) {
    int kept = 0;
    for (int i = 0; i < list->count; i++)
        if (list->items[i])
            list->items[kept++] = list->items[i];
    list->count = kept;
}

/* `end` may be NULL, to leave the items alone. */
static inline void cairn_list_clear(cairn_list *list, void (*end)(void *item)) {
    for (int i = 0; end && i < list->count; i++)
        end(list->items[i]);
    free(list->items);
    *list = (cairn_list){0};
}

#endif
