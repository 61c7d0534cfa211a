#include "memory/stores/store_table.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"

/* Unlike /tmp, it is rarely in RAM. */
static const char usual_folder[] = "/var/tmp";

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_store_table current;

const char *cairn_place_of(const cairn_store_places *places, cairn_tier tier) {
    if (tier == CAIRN_NETWORK_PEER)
        return places->peer;
    if (tier > CAIRN_NVME_MMAP && *places->disk_dir)
        return places->disk_dir;
    return !cairn_tier_is_cold(tier) ? "" : (*places->spill_dir ? places->spill_dir : usual_folder);
}

cairn_status cairn_store_table_open(cairn_store_table *self, cairn_tier tier,
                                    cairn_list *warnings) {
    const char *place = cairn_place_of(&self->places, tier);
    cairn_store **out = &self->stores[tier];
    if (*out)
        return CAIRN_OK;
    if (cairn_tier_is_gpu(tier))
        return cairn_open_vram_store(self->places.gpu, out);
    if (tier == CAIRN_DISK_COMPRESSED)
        return cairn_open_compressed_store(place, warnings, out);
    if (tier != CAIRN_NETWORK_PEER)
        return cairn_open_file_store(place, warnings, out);
    cairn_muted muted = cairn_os_mute_write_signals();
    cairn_status status = cairn_open_peer_store(place, warnings, out);
    cairn_os_unmute(&muted);
    return status;
}

void cairn_give_warnings(cairn_list *warnings, cairn_warning_handler warn, void *context) {
    for (int i = 0; i < warnings->count; i++) {
        if (warn)
            warn(warnings->items[i], context);
        else
            fprintf(stderr, "cairn: %s\n", (const char *)warnings->items[i]);
    }
    cairn_list_clear(warnings, free);
}

cairn_status cairn_take_store(cairn_tier tier, cairn_store **out) {
    cairn_list warnings = {0};
    pthread_mutex_lock(&lock);
    cairn_status status = cairn_store_table_open(&current, tier, &warnings);
    *out = cairn_store_hold(current.stores[tier]);
    pthread_mutex_unlock(&lock);
    cairn_give_warnings(&warnings, NULL, NULL);
    return status;
}

static bool is_same_place(const cairn_store_places *one, const cairn_store_places *other,
                          cairn_tier tier) {
    return cairn_tier_is_gpu(tier)
               ? one->gpu == other->gpu
               : strcmp(cairn_place_of(one, tier), cairn_place_of(other, tier)) == 0;
}

void cairn_store_table_inherit(cairn_store_table *self) {
    pthread_mutex_lock(&lock);
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++)
        if (is_same_place(&self->places, &current.places, tier))
            self->stores[tier] = cairn_store_hold(current.stores[tier]);
    pthread_mutex_unlock(&lock);
}

void cairn_store_table_clear(cairn_store_table *self) {
    for (int tier = 0; tier < CAIRN_TIER_COUNT; tier++) {
        cairn_store_drop(self->stores[tier]);
        self->stores[tier] = NULL;
    }
}

cairn_store_table *cairn_current_stores_lock(void) {
    pthread_mutex_lock(&lock);
    return &current;
}

void cairn_current_stores_unlock(void) {
    pthread_mutex_unlock(&lock);
}
