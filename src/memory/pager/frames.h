/* Allocating and evicting the budget's frames. Each call needs the pager's lock, and may release
 * it meanwhile. */
#ifndef CAIRN_MEMORY_PAGER_FRAMES_H
#define CAIRN_MEMORY_PAGER_FRAMES_H

#include "memory/pager/page_table.h"

/* Gives a busy page a frame, evicting another page if need be. A prefetch passes the time of its
 * visit as `deadline`: it then evicts only a page that is needed later, and never waits. */
cairn_status cairn_take_frame(cairn_page *page, uint64_t task, uint64_t deadline);

/* Gives a frame beyond the budget, up to half of the rest of the machine's memory. */
cairn_status cairn_take_extra_frame(cairn_page *page);

/* Evicts until the frames are within the budget, or all are held. */
cairn_status cairn_shed_frames(uint64_t task);

/* If no part is resident in it and nobody is using it, gives its frame to the system. */
void cairn_drop_frame_if_idle(cairn_page *page);

/* Counts one use that depended on values. Pages with the most such uses stay the longest. */
void cairn_heat_page(cairn_page *page);

/* These only update the page table; they map and unmap nothing. */
cairn_status cairn_add_frame(cairn_page *page);
void cairn_remove_frame(cairn_page *page);

#endif
