/* Bounce buffers: memory outside the budget, for bytes on their way to or from a file or a store.
 * There are as many as were ever in use at once. Safe from any thread. */
#ifndef CAIRN_MEMORY_BOUNCE_H
#define CAIRN_MEMORY_BOUNCE_H

#include "base/pages.h"
#include "base/status.h"

#define CAIRN_BOUNCE_SIZE CAIRN_HUGE_PAGE

/* Aligned like a page. */
cairn_status cairn_bounce_take(char **out);

/* Accepts NULL. */
void cairn_bounce_give_back(char *bounce);

#endif
