/* Copying parts to and from the stores. Each call needs the pager's lock, and may release it
 * meanwhile. An error message names the tier. `task` is the number of the task that asks. */
#ifndef CAIRN_MEMORY_PAGER_COPIES_H
#define CAIRN_MEMORY_PAGER_COPIES_H

#include "memory/pager/page_table.h"

/* Whether the tier's budget allows the buffer an extent. On the GPU an extent takes the whole
 * buffer's size, however few of its parts are there. */
bool cairn_may_have_extent(const cairn_paged *record, cairn_tier tier);

/* Takes a reference to the record's extent in the tier, and reserves one if there is none. */
cairn_status cairn_store_extent_take(cairn_paged *record, cairn_tier tier);

/* Returns unused extents to their stores, and waits for any thread that is doing so. */
void cairn_release_dead_extents(void);

/* Reserves bytes of a tier's budget, until the registry's entry `id` is removed. */
cairn_verdict cairn_set_aside(uint64_t id, cairn_tier tier, uint64_t bytes);

/* For these three, the caller has marked the part's page busy and holds a reference to its
 * record. `data` is the part's own memory, or the same offset in another page. */
cairn_status cairn_read_copy(const cairn_part *part, char *data, uint64_t task);
cairn_status cairn_write_copy(const cairn_part *part, cairn_tier tier, char *data, uint64_t task,
                              uint64_t *checksum);

/* Writes a dirty part back, to the first tier that will take it. */
cairn_status cairn_clean_part(cairn_part *part, uint64_t task);

#endif
