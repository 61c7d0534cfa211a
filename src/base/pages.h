/* Address space, and the memory behind it. Sizes and addresses are multiples of CAIRN_HUGE_PAGE. */
#ifndef CAIRN_BASE_PAGES_H
#define CAIRN_BASE_PAGES_H

#include <stdbool.h>
#include <stddef.h>

#define CAIRN_HUGE_PAGE ((size_t)2 << 20)

typedef enum cairn_mapping {
    CAIRN_MAP_DEVICE,   /* a forked child does not get it */
    CAIRN_MAP_RESERVED, /* the same, but it faults until it is opened */
    CAIRN_MAP_HOST
} cairn_mapping;

/* On huge pages where the system grants them. NULL on failure. */
void *cairn_pages_map(size_t size, cairn_mapping kind);
void cairn_pages_unmap(void *address, size_t size);

/* The huge page's memory is then taken only as it is touched, unless it has been already. */
void cairn_page_make_small(void *address);

/* False if the process has too many mappings, or too little memory. */
bool cairn_pages_open(void *address, size_t size);

/* Gives the memory back. The range then faults, where it would otherwise read as zeros. */
void cairn_pages_close(void *address, size_t size);

/* Closes one page and opens another, with the same memory if it can: that saves clearing it. The
 * first is closed even on failure. */
bool cairn_page_hand_over(void *from, void *to);

#endif
