/* Copying parts to and from the stores. Each call needs the pager's lock, and may release it
 * meanwhile. An error message names the tier. `task` is the number of the task that asks. */
#ifndef CAIRN_MEMORY_PAGER_COPIES_H
#define CAIRN_MEMORY_PAGER_COPIES_H

#include "memory/pager/page_table.h"

/* Whether the tier's budget allows the buffer an extent. On the GPU an extent takes the whole
 * buffer's size, however few of its parts are there. */
bool cairn_may_have_extent(const cairn_paged *record, cairn_tier tier);

/* Takes a reference to the record's extent in the tier, and reserves one if there is none.
 * CAIRN_REFUSED if the store has no room. */
cairn_status cairn_store_extent_take(cairn_paged *record, cairn_tier tier);

/* Returns unused extents to their stores, and waits for any thread that is doing so. */
void cairn_release_dead_extents(void);

/* Reserves bytes of a tier's budget, until the registry's entry `id` is removed. */
cairn_verdict cairn_set_aside(uint64_t id, cairn_tier tier, uint64_t bytes);

/* The first releases the lock, and the second takes it again and counts the bytes and the time. */
void cairn_transfer_begin(bool writes);
void cairn_transfer_end(bool writes, uint64_t bytes);

/* For the rest, the caller has marked the part's page busy and holds a reference to its
 * record. `data` is the part's own memory, or the same offset in another page. */
cairn_status cairn_read_copy(const cairn_part *part, cairn_chunks chunks, char *data,
                             uint64_t task);
cairn_status cairn_write_copy(const cairn_part *part, cairn_tier tier, char *data, uint64_t task);

/* Writes to the first tier that will take the part, and gives the caller a reference to the
 * record's extent there. */
cairn_status cairn_spill_part(const cairn_part *part, char *data, uint64_t task, cairn_tier *out);

/* The same, but what it has written becomes the part's copy. */
cairn_status cairn_clean_part(cairn_part *part, char *data, uint64_t task);

#endif
