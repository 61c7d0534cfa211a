/* Reading a part that is away, from its copy, its bundle or its origins. Each call needs the
 * pager's lock, and may release it meanwhile. The caller has marked the part's page busy, and holds
 * a reference to its record. */
#ifndef CAIRN_MEMORY_PAGER_LOADS_H
#define CAIRN_MEMORY_PAGER_LOADS_H

#include "memory/pager/page_table.h"

/* Makes the part resident, with at least these chunks. Its page has a frame. */
cairn_status cairn_load_part(cairn_part *part, cairn_chunks wanted, uint64_t task);

/* How many bytes that would move, for a part that lacks some of the chunks. */
uint64_t cairn_bytes_to_load(const cairn_part *part, cairn_chunks wanted);

/* Reads all of it into `data`, which is at the part's own offset in another page. */
cairn_status cairn_read_part(const cairn_part *part, char *data, uint64_t task);

#endif
