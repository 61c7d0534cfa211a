/* A gather or scatter on a large table needs only the pages that its indices pick. It finds those
 * first, and then runs once for each window of them. */
#ifndef CAIRN_PAGED_WINDOWS_H
#define CAIRN_PAGED_WINDOWS_H

#include "paged/box.h"

bool cairn_needs_windows(const cairn_op *op);

/* The cutter's piece is prepared. `others` counts the pages of its list and indices. */
cairn_status cairn_do_in_windows(cairn_cutter *self, int64_t others);

#endif
