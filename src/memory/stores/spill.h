/* A spill file. It has no name, so no other user can open it and it ends with the process. It is
 * sparse, and is read and written past the page cache, which would be RAM outside the budget. */
#ifndef CAIRN_MEMORY_STORES_SPILL_H
#define CAIRN_MEMORY_STORES_SPILL_H

#include <limits.h>
#include <pthread.h>

#include "base/heap.h"
#include "memory/stores/store.h"

typedef struct cairn_spill {
    cairn_store store;
    int file;
    atomic_bool is_direct;
    pthread_mutex_t lock; /* guards the heap */
    cairn_heap heap;
    char folder[PATH_MAX];
} cairn_spill;

cairn_status cairn_spill_open(const cairn_store_kind *kind, const char *folder,
                              cairn_list *warnings, cairn_store **out);
void cairn_spill_close(cairn_store *store);

/* Allocates a range of the file. It takes disk space only as it is written. */
cairn_status cairn_spill_take(cairn_spill *spill, size_t size, cairn_block **out);
void cairn_spill_give_back(cairn_spill *spill, cairn_block *block);

/* Sizes, offsets and addresses are multiples of CAIRN_IO_UNIT. */
cairn_status cairn_spill_write(cairn_spill *spill, const cairn_block *block, size_t offset,
                               const char *data, size_t size);
cairn_status cairn_spill_read(cairn_spill *spill, const cairn_block *block, size_t offset,
                              char *data, size_t size);

/* Read-only. The caller unmaps the block's size. */
cairn_status cairn_spill_map(cairn_spill *spill, const cairn_block *block, void **out);

#endif
