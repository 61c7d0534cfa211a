#include "tiler/tiles.h"

cairn_status cairn_tile_list_add(cairn_tile_list *list, cairn_tile *tile, int64_t pages) {
    CAIRN_TRY(CAIRN_RESERVE(list->tiles, list->capacity, list->count + 1));
    list->tiles[list->count++] = *tile;
    list->most_pages = cairn_max(list->most_pages, pages);
    tile->parts = (cairn_working_set){0};
    return CAIRN_OK;
}

void cairn_tile_list_rewind(cairn_tile_list *list, const cairn_tile_list *earlier) {
    while (list->count > earlier->count)
        cairn_working_set_clear(&list->tiles[--list->count].parts);
    while (list->blocks.count > earlier->blocks.count)
        free(list->blocks.items[--list->blocks.count]);
    while (list->temporaries.count > earlier->temporaries.count)
        cairn_buffer_free(list->temporaries.items[--list->temporaries.count]);
    list->most_pages = earlier->most_pages;
}

void cairn_tile_list_clear(cairn_tile_list *list) {
    const cairn_tile_list empty = {0};
    cairn_tile_list_rewind(list, &empty);
    free(list->tiles);
    cairn_list_clear(&list->blocks, NULL);
    cairn_list_clear(&list->temporaries, NULL);
    *list = empty;
}

cairn_status cairn_publish_tiles(const cairn_tile_list *list, cairn_access_plan *plan) {
    for (int i = 0; i < list->count; i++)
        CAIRN_TRY(cairn_access_plan_add(plan, &list->tiles[i].parts));
    cairn_access_plan_publish(plan);
    return CAIRN_OK;
}

/* A small block never crosses a page. Large ones of whole pages all start on one. */
cairn_status cairn_allocate_paged(cairn_pool *scratch, size_t size, cairn_buffer **out) {
    *out = NULL;
    if (size == 0)
        return CAIRN_OK;
    if (size > CAIRN_SMALL_BLOCK)
        size = (size_t)cairn_pages_for(size) * CAIRN_HUGE_PAGE;
    return cairn_pool_allocate_at_once(scratch, size, out);
}
