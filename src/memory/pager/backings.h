/* Giving parts their backings, which page_table.h defines, and taking those away. Safe from any
 * thread. Runs count from the start of a buffer. */
#ifndef CAIRN_MEMORY_PAGER_BACKINGS_H
#define CAIRN_MEMORY_PAGER_BACKINGS_H

#include <sys/stat.h>

#include "ir/view.h"
#include "memory/origins/origin.h"

/* Zero is its initial state. Each run has a reference to its origin. */
typedef struct cairn_run_list {
    cairn_run *runs;
    int count, capacity;
} cairn_run_list;

/* Takes a reference of its own. A run that continues the last is joined to it. */
cairn_status cairn_run_list_add(cairn_run_list *list, cairn_run run);
void cairn_run_list_clear(cairn_run_list *list);

/* Held from finding runs until a buffer is backed with them. A release would miss any that were on
 * their way from one part to another. */
void cairn_backings_lock(void);
void cairn_backings_unlock(void);

/* Overwrites what the runs cover, without reading it. No queued op may use the buffer or its block.
 * CAIRN_UNSUPPORTED, with nothing changed, if the buffer must stay in RAM, or if a part that the
 * runs cover only some of holds other data. After any other failure, some runs have taken effect.
 */
cairn_status cairn_back_with_runs(cairn_buffer *buffer, const cairn_run_list *list);

/* Whether a copy of so many of the buffer's bytes should take over their origins. That is so while
 * a loader is still arranging them. Once they are in use, a copy from RAM is far quicker than a
 * read.
 */
bool cairn_claim_origins(const cairn_buffer *buffer, size_t size);

/* Adds the runs behind the buffer's extent, counted from its start. CAIRN_UNSUPPORTED unless they
 * cover it. */
cairn_status cairn_find_runs(const cairn_buffer *buffer, cairn_extent extent, cairn_run_list *out);

/* Leaves no part backed by this file: those all in RAM become dirty, and the rest are spilled. */
cairn_status cairn_release_backings(const struct stat *file);

#endif
