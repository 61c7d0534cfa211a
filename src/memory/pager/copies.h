/* Copying parts to and from the stores. Each call needs the lock, and lets go of it meanwhile. A
 * failure names the tier. `task` numbers the work that asks. */
#ifndef CAIRN_MEMORY_PAGER_COPIES_H
#define CAIRN_MEMORY_PAGER_COPIES_H

#include "memory/pager/page_table.h"

/* A room on the GPU takes the whole buffer's size, however few of its parts are there. */
bool cairn_may_have_room(const cairn_paged *record, cairn_tier tier);

/* Adds a user to the record's room in the tier, which is made if there is none. */
cairn_status cairn_store_extent_take(cairn_paged *record, cairn_tier tier);

/* Gives back the rooms that have ended, and waits for any thread that is doing so. */
void cairn_release_dead_rooms(void);

/* Sets bytes of a tier's budget aside, until the registry's entry `id` is removed. */
cairn_verdict cairn_set_aside(uint64_t id, cairn_tier tier, uint64_t bytes);

/* For these three the part's page is busy, and its record has a reference. `data` is the part's
 * own, or lies at the same place in another page. */
cairn_status cairn_read_copy(const cairn_part *part, char *data, uint64_t task);
cairn_status cairn_write_copy(const cairn_part *part, cairn_tier tier, char *data, uint64_t task,
                              uint64_t *checksum);

/* Makes a dirty part clean, in the first tier that will take it. */
cairn_status cairn_clean_part(cairn_part *part, uint64_t task);

#endif
