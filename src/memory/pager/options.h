/* The pager's settings, read from text. */
#ifndef CAIRN_MEMORY_PAGER_OPTIONS_H
#define CAIRN_MEMORY_PAGER_OPTIONS_H

#include "base/settings.h"
#include "cairn/placement.h"
#include "memory/stores/store_table.h"

/* Zero is its initial state, and stands for the default of each. */
typedef struct cairn_options {
    size_t ram;
    cairn_store_places places;
    int spill_count;
    cairn_tier spill_to[CAIRN_TIER_COUNT];
    bool has_budget[CAIRN_TIER_COUNT];
    size_t budgets[CAIRN_TIER_COUNT];
} cairn_options;

/* After a failure the options are partly changed. */
cairn_status cairn_options_set(cairn_options *options, cairn_setting setting);
cairn_status cairn_options_read_environment(cairn_options *options);

/* The name of the setting that says where the tier is, or NULL if it has none. */
const char *cairn_setting_of_tier(cairn_tier tier);

/* A bit for each tier whose folder or peer these settings unset. */
unsigned cairn_tiers_unset_by(const cairn_setting *settings, int count);

/* The tiers that eviction fills. Gives how many there are. */
int cairn_options_spill_order(const cairn_options *options, cairn_tier out[CAIRN_TIER_COUNT]);

#endif
