/* Lists the allocator's blocks. A slab counts as a segment of the graph's pool that has it. */
#include "base/process.h"
#include "memory/allocator.h"
#include "memory/gauges.h"
#include "memory/segments.h"

typedef struct block_list {
    cairn_block_info *items;
    int count, capacity;
} block_list;

static cairn_status add_block(block_list *list, const cairn_block *block) {
    CAIRN_TRY(CAIRN_RESERVE(list->items, list->capacity, list->count + 1));
    cairn_block_info *info = &list->items[list->count++];
    *info = cairn_block_describe(block);
    info->starts_segment = !block->below || block->below->inner;
    return CAIRN_OK;
}

static cairn_status add_segment_blocks(const cairn_block *lowest, void *list) {
    for (const cairn_block *block = lowest; block; block = block->above) {
        if (!block->inner)
            CAIRN_TRY(add_block(list, block));
        for (const cairn_block *inner = block->inner; inner; inner = inner->above)
            CAIRN_TRY(add_block(list, inner));
    }
    return CAIRN_OK;
}

cairn_status cairn_memory_list_blocks(cairn_block_info **out, int *out_count) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_REQUIRE_POINTER(out_count);
    CAIRN_TRY(cairn_refuse_forked_child());
    block_list list = {0};
    cairn_memory_lock();
    cairn_status status = cairn_segments_visit(add_segment_blocks, &list);
    cairn_memory_unlock();
    if (status != CAIRN_OK) {
        free(list.items);
        return status;
    }
    *out = list.items;
    *out_count = list.count;
    return CAIRN_OK;
}
