#include "base/heap.h"

#include <stdlib.h>

/* A request's own bin may hold only smaller blocks, so its search is cut short. */
enum { BIN_BITS = 3, MAX_LOOKS = 32 };

static int bin_of(size_t size) {
    int top = 63 - __builtin_clzll(size);
    return top << BIN_BITS | (int)(size >> (top - BIN_BITS) & ((1U << BIN_BITS) - 1));
}

static void link_free(cairn_block *block) {
    cairn_heap *heap = block->heap;
    int bin = bin_of(block->size);
    block->is_free = true;
    block->previous = NULL;
    block->next = heap->bins[bin];
    if (block->next)
        block->next->previous = block;
    heap->bins[bin] = block;
    heap->filled[bin / 64] |= UINT64_C(1) << bin % 64;
}

static void unlink_free(cairn_block *block) {
    cairn_heap *heap = block->heap;
    int bin = bin_of(block->size);
    block->is_free = false;
    *(block->previous ? &block->previous->next : &heap->bins[bin]) = block->next;
    if (block->next)
        block->next->previous = block->previous;
    if (!heap->bins[bin])
        heap->filled[bin / 64] &= ~(UINT64_C(1) << bin % 64);
}

cairn_block *cairn_heap_add_segment(cairn_heap *heap, char *data, size_t size) {
    cairn_block *block = calloc(1, sizeof *block);
    if (!block)
        return NULL;
    block->data = data;
    block->size = size;
    block->heap = heap;
    link_free(block);
    return block;
}

static cairn_block *find_fit(const cairn_heap *heap, size_t size) {
    int bin = bin_of(size);
    cairn_block *block = heap->bins[bin];
    for (int looks = 0; block && looks < MAX_LOOKS; looks++, block = block->next)
        if (block->size >= size)
            return block;
    for (bin++; bin < CAIRN_HEAP_BINS; bin = (bin | 63) + 1) {
        uint64_t filled = heap->filled[bin / 64] >> bin % 64;
        if (filled)
            return heap->bins[bin + __builtin_ctzll(filled)];
    }
    return NULL;
}

cairn_block *cairn_heap_take(cairn_heap *heap, size_t size) {
    cairn_block *block = find_fit(heap, size);
    if (!block)
        return NULL;
    unlink_free(block);
    /* If there is no memory for the remainder's record, the block is not split. */
    cairn_block *rest = NULL;
    if (block->size > size)
        rest = heap->spare ? heap->spare : malloc(sizeof *rest);
    if (rest) {
        heap->spare = NULL;
        *rest = (cairn_block){.data = block->data + size,
                              .size = block->size - size,
                              .heap = heap,
                              .below = block,
                              .above = block->above};
        if (rest->above)
            rest->above->below = rest;
        block->above = rest;
        block->size = size;
        link_free(rest);
    }
    return block;
}

static void absorb_above(cairn_block *block) {
    cairn_block *above = block->above;
    block->size += above->size;
    block->above = above->above;
    if (block->above)
        block->above->below = block;
    if (block->heap->spare)
        free(above);
    else
        block->heap->spare = above;
}

void cairn_heap_give_back(cairn_block *block) {
    if (block->above && block->above->is_free) {
        unlink_free(block->above);
        absorb_above(block);
    }
    if (block->below && block->below->is_free) {
        block = block->below;
        unlink_free(block);
        absorb_above(block);
    }
    link_free(block);
}

void cairn_heap_remove_idle(cairn_heap *heap, cairn_block **list) {
    free(heap->spare);
    heap->spare = NULL;
    for (int bin = 0; bin < CAIRN_HEAP_BINS; bin++) {
        for (cairn_block *block = heap->bins[bin], *next = NULL; block; block = next) {
            next = block->next;
            if (!block->below && !block->above) {
                unlink_free(block);
                block->next = *list;
                *list = block;
            }
        }
    }
}
