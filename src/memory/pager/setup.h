/* Puts the pager's settings into force, and opens the stores that they name. */
#ifndef CAIRN_MEMORY_PAGER_SETUP_H
#define CAIRN_MEMORY_PAGER_SETUP_H

#include "cairn/placement.h"
#include "memory/stores/store.h"

/* Once, before any device memory is made. With a budget, the pager is then on. */
cairn_status cairn_setup_from_environment(void);

/* For one thread at a time. `start` turns the pager on, and is called if there is to be a budget.
 * `warnings` gets texts from malloc. A failure leaves the settings as they were. */
cairn_status cairn_setup_change(const cairn_setting *settings, int count,
                                cairn_status (*start)(void), cairn_list *warnings);

/* The tier's store, with a hold; it is opened if need be. Not with the pager's lock. */
cairn_status cairn_take_store(cairn_tier tier, cairn_store **out);

/* The VRAM tiers' budgets are 0 until this has looked for a GPU, which is slow if there is one. */
void cairn_setup_find_gpu(void);

cairn_tier_figures cairn_setup_figures(cairn_tier tier);
void cairn_setup_visit_info(cairn_info_visitor visit, void *context);

/* Prints the warnings on standard error if there is no handler, and frees them. */
void cairn_give_warnings(cairn_list *warnings, cairn_warning_handler warn, void *context);

#endif
