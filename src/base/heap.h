/* A heap carves blocks out of segments, and joins free neighbours again. It takes no lock, and
 * keeps its metadata outside the memory, which queued ops may still be using. */
#ifndef CAIRN_BASE_HEAP_H
#define CAIRN_BASE_HEAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CAIRN_BLOCK_UNIT = 512, CAIRN_HEAP_BINS = 512 };

typedef struct cairn_block {
    char *data;
    size_t size;
    bool is_free;
    struct cairn_heap *heap;
    struct cairn_block *below, *above;   /* neighbours in the segment */
    struct cairn_block *previous, *next; /* in a bin; `next` is the owner's while it is taken */
    struct cairn_use *uses;              /* the owner's */
    struct cairn_buffer *buffer;         /* the owner's */
    struct cairn_history *history;       /* the sanitizer's */
    /* A taken block may be a segment of another heap. It and that segment's lowest block point to
     * each other. */
    struct cairn_block *inner, *outer;
} cairn_block;

/* A new heap is all zeros but for `owner`. Free blocks sit in bins, eight to each doubling of
 * size. */
typedef struct cairn_heap {
    struct cairn_pool *owner;
    cairn_block *spare; /* a block's record, kept for reuse until cairn_heap_remove_idle */
    uint64_t filled[CAIRN_HEAP_BINS / 64];
    cairn_block *bins[CAIRN_HEAP_BINS];
} cairn_heap;

/* Gives the segment's lowest block, which lasts as long as it does. NULL if there is no memory. */
cairn_block *cairn_heap_add_segment(cairn_heap *heap, char *data, size_t size);

/* `size` is a multiple of CAIRN_BLOCK_UNIT. NULL if no free block is large enough. */
cairn_block *cairn_heap_take(cairn_heap *heap, size_t size);
void cairn_heap_give_back(cairn_block *block);

/* Moves each wholly free segment to the front of `list`, as a block that the caller frees. */
void cairn_heap_remove_idle(cairn_heap *heap, cairn_block **list);

#endif
