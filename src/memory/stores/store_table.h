/* Which store serves each tier. One table is current; a change of settings prepares another. */
#ifndef CAIRN_MEMORY_STORES_STORE_TABLE_H
#define CAIRN_MEMORY_STORES_STORE_TABLE_H

#include "base/settings.h"
#include "cairn/placement.h"
#include "memory/stores/store.h"

/* An empty string stands for the default. */
typedef struct cairn_store_places {
    char spill_dir[PATH_MAX], disk_dir[PATH_MAX], peer[CAIRN_SETTING_SIZE];
    int gpu;
} cairn_store_places;

/* Zero is its initial state. */
typedef struct cairn_store_table {
    cairn_store_places places;
    cairn_store *stores[CAIRN_TIER_COUNT]; /* NULL until opened */
} cairn_store_table;

/* The tier's folder or list of servers. Empty for a tier in memory. */
const char *cairn_place_of(const cairn_store_places *places, cairn_tier tier);

/* Gives a new table each store of the current one whose place is unchanged. */
void cairn_store_table_inherit(cairn_store_table *self);

/* Opens the tier's store, unless it is open. `warnings` gets texts from malloc. */
cairn_status cairn_store_table_open(cairn_store_table *self, cairn_tier tier, cairn_list *warnings);
void cairn_store_table_clear(cairn_store_table *self);

/* Gives the current table. Take this lock before the pager's, never after. */
cairn_store_table *cairn_current_stores_lock(void);
void cairn_current_stores_unlock(void);

/* The tier's current store, opened if need be, with a reference for the caller. It takes the lock.
 */
cairn_status cairn_take_store(cairn_tier tier, cairn_store **out);

/* Prints the warnings on standard error if there is no handler, and frees them. */
void cairn_give_warnings(cairn_list *warnings, cairn_warning_handler warn, void *context);

#endif
