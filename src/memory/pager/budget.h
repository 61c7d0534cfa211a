/* How much of the RAM budget an op can use. None of this takes the pager's lock. */
#ifndef CAIRN_MEMORY_PAGER_BUDGET_H
#define CAIRN_MEMORY_PAGER_BUDGET_H

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

bool cairn_pager_has_budget(void);

/* The frames that one op can count on: the budget's, less those that pins take. Even with no
 * budget it is no more than can be addressed, so callers can multiply it. */
int64_t cairn_pager_capacity(void);

/* Fails, and names the smallest budget, unless that many pages fit. */
cairn_status cairn_pager_check_fit(const char *name, int64_t pages);

/* The error for work that needs `pages` at once, while `taken` others cannot be evicted. */
cairn_status cairn_pager_fail_to_fit(const char *name, int64_t pages, int64_t taken);

#endif
