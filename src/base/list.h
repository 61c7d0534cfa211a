/* A growing list of pointers. */
#ifndef CAIRN_BASE_LIST_H
#define CAIRN_BASE_LIST_H

#include <limits.h>
#include <stdlib.h>

#include "base/status.h"

/* Zero is its initial state. */
typedef struct cairn_list {
    int count, capacity;
    void **items;
} cairn_list;

static inline cairn_status cairn_list_add(cairn_list *list, void *item) {
    if (list->count == list->capacity) {
        int capacity = list->capacity < INT_MAX / 4 ? 2 * list->capacity + 8 : 0;
        void **items = capacity ? realloc(list->items, (size_t)capacity * sizeof *items) : NULL;
        if (!items)
            return CAIRN_NO_HEAP("a list");
        list->items = items;
        list->capacity = capacity;
    }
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
