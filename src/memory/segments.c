#include "memory/segments.h"

#include "base/asan.h"
#include "base/process.h"
#include "memory/gauges.h"
#include "memory/pager/pager.h"

typedef struct segment {
    const cairn_block *lowest;
    size_t size;
    struct segment *next;
} segment;

/* Of device memory, and of pinned memory. */
static segment *segments[2];

bool cairn_segment_add(cairn_heap *heap, size_t size, bool is_pinned) {
    cairn_mapping kind = cairn_pager_is_on() ? CAIRN_MAP_RESERVED : CAIRN_MAP_DEVICE;
    segment *added = malloc(sizeof *added);
    char *data = added ? cairn_pages_map(size, is_pinned ? CAIRN_MAP_HOST : kind) : NULL;
    const cairn_block *lowest = data ? cairn_heap_add_segment(heap, data, size) : NULL;
    if (!lowest) {
        if (data)
            cairn_pages_unmap(data, size);
        free(added);
        return false;
    }
    if (!cairn_pager_is_on())
        cairn_asan_poison(data, size, true);
    *added = (segment){lowest, size, segments[is_pinned]};
    segments[is_pinned] = added;
    return true;
}

void cairn_segment_remove(const cairn_block *whole, bool is_pinned) {
    segment **link = &segments[is_pinned];
    while ((*link)->lowest != whole)
        link = &(*link)->next;
    segment *removed = *link;
    *link = removed->next;
    free(removed);
}

void cairn_segment_unmap(cairn_block *whole) {
    cairn_pager_forget(whole->data, whole->size);
    cairn_asan_poison(whole->data, whole->size, false);
    cairn_pages_unmap(whole->data, whole->size);
    free(whole);
}

static const segment *segment_at(const void *address, bool is_pinned) {
    const segment *found = segments[is_pinned];
    while (found && (uintptr_t)address - (uintptr_t)found->lowest->data >= found->size)
        found = found->next;
    return found;
}

bool cairn_is_pinned(const void *address) {
    cairn_memory_lock();
    bool is_pinned = segment_at(address, true) != NULL;
    cairn_memory_unlock();
    return is_pinned;
}

static const cairn_block *block_at(const cairn_block *block, const void *address) {
    while (block && (uintptr_t)address - (uintptr_t)block->data >= block->size)
        block = block->above;
    return block;
}

cairn_buffer *cairn_buffer_at(const void *address) {
    cairn_memory_lock();
    const segment *found = segment_at(address, false);
    const cairn_block *block = found ? block_at(found->lowest, address) : NULL;
    if (block && block->inner)
        block = block_at(block->inner, address);
    cairn_buffer *buffer = block ? block->buffer : NULL;
    if (buffer &&
        (buffer->is_freed || (size_t)((const char *)address - buffer->data) >= buffer->size))
        buffer = NULL;
    cairn_memory_unlock();
    return buffer;
}

cairn_status cairn_segments_visit(cairn_status (*visit)(const cairn_block *lowest, void *context),
                                  void *context) {
    for (const segment *own = segments[false]; own; own = own->next)
        CAIRN_TRY(visit(own->lowest, context));
    return CAIRN_OK;
}

static void visit_blocks(const cairn_block *lowest, void (*visit)(cairn_buffer *buffer)) {
    for (const cairn_block *block = lowest; block; block = block->above)
        if (block->buffer)
            visit(block->buffer);
}

void cairn_memory_visit_buffers(void (*visit)(cairn_buffer *buffer)) {
    cairn_memory_lock();
    for (const segment *own = segments[false]; own; own = own->next) {
        visit_blocks(own->lowest, visit);
        for (const cairn_block *block = own->lowest; block; block = block->above)
            visit_blocks(block->inner, visit);
    }
    cairn_memory_unlock();
}

static void end_paged_segment(void *paged) {
    cairn_list_clear(&((cairn_paged_segment *)paged)->buffers, NULL);
    free(paged);
}

static cairn_status list_buffers(const cairn_block *lowest, cairn_list *buffers) {
    for (const cairn_block *block = lowest; block; block = block->above)
        if (block->buffer)
            CAIRN_TRY(cairn_list_add(buffers, block->buffer));
    return CAIRN_OK;
}

static cairn_status list_segment(const segment *own, cairn_list *buffers) {
    CAIRN_TRY(list_buffers(own->lowest, buffers));
    for (const cairn_block *block = own->lowest; block; block = block->above)
        CAIRN_TRY(list_buffers(block->inner, buffers));
    return CAIRN_OK;
}

cairn_status cairn_memory_open_buffers(cairn_list *out) {
    cairn_status status = CAIRN_OK;
    cairn_memory_lock();
    for (const segment *own = segments[false]; own && status == CAIRN_OK; own = own->next)
        status = list_segment(own, out);
    for (int i = 0; i < out->count; i++) {
        cairn_buffer *buffer = out->items[i];
        if (status != CAIRN_OK || buffer->is_freed) {
            out->items[i] = NULL;
            continue;
        }
        buffer->keeps++;
        buffer->opened++;
        cairn_buffer_hold(buffer);
    }
    cairn_memory_unlock();
    cairn_list_compact(out);
    return status;
}

static cairn_status list_segments(cairn_list *list) {
    for (const segment *own = segments[false]; own; own = own->next) {
        cairn_paged_segment *paged = calloc(1, sizeof *paged);
        CAIRN_TRY(cairn_list_adopt(list, paged));
        paged->data = own->lowest->data;
        paged->size = own->size;
        CAIRN_TRY(list_segment(own, &paged->buffers));
    }
    return CAIRN_OK;
}

static cairn_status with_segments(cairn_status (*change)(const cairn_list *list)) {
    cairn_list list = {0};
    cairn_memory_lock();
    cairn_status status = list_segments(&list);
    if (status == CAIRN_OK)
        status = change(&list);
    cairn_memory_unlock();
    cairn_list_clear(&list, end_paged_segment);
    return status;
}

cairn_status cairn_memory_start_paging(void) {
    return with_segments(cairn_pager_start);
}

cairn_status cairn_memory_stop_paging_if_idle(void) {
    return with_segments(cairn_pager_stop_if_idle);
}
