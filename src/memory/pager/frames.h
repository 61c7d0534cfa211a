/* Dealing out the budget's frames. Each call needs the lock, and may let go of it meanwhile. */
#ifndef CAIRN_MEMORY_PAGER_FRAMES_H
#define CAIRN_MEMORY_PAGER_FRAMES_H

#include "memory/pager/page_table.h"

/* Gives a busy page a frame, if need be another page's. With a `deadline`, that is only ever one
 * whose next visit is later, and there is no waiting. */
cairn_status cairn_take_frame(cairn_page *page, uint64_t task, uint64_t deadline);

/* The same, past the budget. It stops at half of the rest of the machine's memory. */
cairn_status cairn_take_extra_frame(cairn_page *page);

/* Evicts until the frames are within the budget, or all are held. */
cairn_status cairn_shed_frames(uint64_t task);

/* If no part is resident in it and nobody is using it, gives its frame to the system. */
void cairn_drop_frame_if_idle(cairn_page *page);

/* These only keep the books. */
cairn_status cairn_add_frame(cairn_page *page);
void cairn_remove_frame(cairn_page *page);

#endif
