/* Puts the pager's settings into force, and opens the stores that they name. */
#ifndef CAIRN_MEMORY_PAGER_SETUP_H
#define CAIRN_MEMORY_PAGER_SETUP_H

#include "cairn/placement.h"
#include "memory/stores/store_table.h"

/* Once, before any device memory is made. If there is a budget, it calls `start` to turn the pager
 * on. */
cairn_status cairn_setup_from_environment(cairn_status (*start)(void));

/* For one thread at a time. `start` turns the pager on, and is called if there is to be a budget.
 * `warnings` gets texts from malloc. A failure leaves the settings as they were. */
cairn_status cairn_setup_change(const cairn_setting *settings, int count,
                                cairn_status (*start)(void), cairn_list *warnings);

/* A VRAM tier's budget is at most what it has taken and what its GPU has free. */
cairn_tier_figures cairn_setup_figures(cairn_tier tier);
void cairn_setup_visit_info(cairn_info_visitor visit, void *context);

#endif
