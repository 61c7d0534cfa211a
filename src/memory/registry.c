#include "cairn/registry.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/table.h"

enum { FIRST_SIZE = 16 };

/* Open addressing, at most half full. An id of 0 marks an empty place. */
struct cairn_registry {
    pthread_mutex_t lock;
    uint64_t capacity, count;
    size_t size;
    cairn_registry_entry *entries;
    cairn_tier_figures tiers[CAIRN_TIER_COUNT];
};

const char *cairn_tier_name(cairn_tier tier) {
    static const char *const names[CAIRN_TIER_COUNT] = {"VRAM_HOT",        "VRAM_WARM",   "RAM_HOT",
                                                        "RAM_WARM",        "NVME_MMAP",   "DISK",
                                                        "DISK_COMPRESSED", "NETWORK_PEER"};
    return (unsigned)tier < CAIRN_TIER_COUNT ? names[tier] : NULL;
}

const char *cairn_verdict_name(cairn_verdict verdict) {
    static const char *const names[] = {
        "OK", "PROMOTED", "DEMOTED", "NO_BUDGET", "REFUSED_HOTLOCK", "INVALID", "NULL"};
    return (unsigned)verdict < CAIRN_LENGTH(names) ? names[verdict] : NULL;
}

cairn_status cairn_registry_create(uint64_t capacity, const uint64_t budgets[CAIRN_TIER_COUNT],
                                   cairn_registry **out) {
    CAIRN_REQUIRE_POINTER(budgets);
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_REQUIRE(capacity > 0, "a registry's capacity should be at least 1");
    cairn_registry *registry = calloc(1, sizeof *registry);
    cairn_registry_entry *entries = calloc(FIRST_SIZE, sizeof *entries);
    if (!registry || !entries) {
        free(registry);
        free(entries);
        return CAIRN_NO_HEAP("a registry");
    }
    pthread_mutex_init(&registry->lock, NULL);
    registry->capacity = capacity;
    registry->size = FIRST_SIZE;
    registry->entries = entries;
    for (int tier = 0; tier < CAIRN_TIER_COUNT; tier++)
        registry->tiers[tier].budget = budgets[tier];
    *out = registry;
    return CAIRN_OK;
}

void cairn_registry_destroy(cairn_registry *registry) {
    if (!registry)
        return;
    pthread_mutex_destroy(&registry->lock);
    free(registry->entries);
    free(registry);
}

/* Ids are often addresses, whose low bits are all alike. */
static size_t home_of(uint64_t id, size_t size) {
    return cairn_hash_word(cairn_hash_word(0, id), 0) & (size - 1);
}

/* The id's entry, or the empty place where it would go. */
static cairn_registry_entry *place_of(cairn_registry_entry *entries, size_t size, uint64_t id) {
    size_t at = home_of(id, size);
    while (entries[at].id != 0 && entries[at].id != id)
        at = (at + 1) & (size - 1);
    return &entries[at];
}

static bool grow(cairn_registry *registry) {
    cairn_registry_entry *larger = calloc(2 * registry->size, sizeof *larger);
    if (!larger)
        return false;
    for (size_t i = 0; i < registry->size; i++)
        if (registry->entries[i].id != 0)
            *place_of(larger, 2 * registry->size, registry->entries[i].id) = registry->entries[i];
    free(registry->entries);
    registry->entries = larger;
    registry->size *= 2;
    return true;
}

static bool has_room(const cairn_tier_figures *tier, uint64_t bytes) {
    return tier->bytes <= tier->budget && bytes <= tier->budget - tier->bytes;
}

static void count_in(cairn_registry *registry, const cairn_registry_entry *entry) {
    registry->tiers[entry->tier].bytes += entry->bytes;
    registry->tiers[entry->tier].count++;
}

static void count_out(cairn_registry *registry, const cairn_registry_entry *entry) {
    registry->tiers[entry->tier].bytes -= entry->bytes;
    registry->tiers[entry->tier].count--;
}

static cairn_verdict unlock(cairn_registry *registry, cairn_verdict verdict) {
    pthread_mutex_unlock(&registry->lock);
    return verdict;
}

cairn_verdict cairn_registry_add(cairn_registry *registry, uint64_t id, cairn_tier tier,
                                 uint64_t bytes, uint64_t home_address, uint64_t now) {
    if (!registry)
        return CAIRN_VERDICT_NULL;
    pthread_mutex_lock(&registry->lock);
    if (id == 0 || !cairn_tier_name(tier) || registry->count == registry->capacity ||
        place_of(registry->entries, registry->size, id)->id != 0)
        return unlock(registry, CAIRN_VERDICT_INVALID);
    if (!has_room(&registry->tiers[tier], bytes))
        return unlock(registry, CAIRN_VERDICT_NO_BUDGET);
    if (2 * registry->count >= registry->size && !grow(registry))
        return unlock(registry, CAIRN_VERDICT_INVALID);
    cairn_registry_entry *entry = place_of(registry->entries, registry->size, id);
    *entry = (cairn_registry_entry){id, bytes, home_address, 0, now, tier, false};
    count_in(registry, entry);
    registry->count++;
    return unlock(registry, CAIRN_VERDICT_OK);
}

/* Holds the lock only if it finds the entry. */
static cairn_registry_entry *lock_entry(cairn_registry *registry, uint64_t id) {
    if (!registry || id == 0)
        return NULL;
    pthread_mutex_lock(&registry->lock);
    cairn_registry_entry *entry = place_of(registry->entries, registry->size, id);
    if (entry->id != 0)
        return entry;
    pthread_mutex_unlock(&registry->lock);
    return NULL;
}

static cairn_verdict not_found(const cairn_registry *registry) {
    return registry ? CAIRN_VERDICT_INVALID : CAIRN_VERDICT_NULL;
}

bool cairn_registry_find(cairn_registry *registry, uint64_t id, cairn_registry_entry *out) {
    const cairn_registry_entry *entry = lock_entry(registry, id);
    if (!entry)
        return false;
    if (out)
        *out = *entry;
    pthread_mutex_unlock(&registry->lock);
    return true;
}

cairn_verdict cairn_registry_touch(cairn_registry *registry, uint64_t id, uint64_t now) {
    cairn_registry_entry *entry = lock_entry(registry, id);
    if (!entry)
        return not_found(registry);
    entry->access_count += entry->access_count < UINT64_MAX;
    entry->last_touched = now;
    return unlock(registry, CAIRN_VERDICT_OK);
}

static cairn_verdict set_pinned(cairn_registry *registry, uint64_t id, bool pinned) {
    cairn_registry_entry *entry = lock_entry(registry, id);
    if (!entry)
        return not_found(registry);
    entry->pinned = pinned;
    return unlock(registry, CAIRN_VERDICT_OK);
}

cairn_verdict cairn_registry_pin(cairn_registry *registry, uint64_t id) {
    return set_pinned(registry, id, true);
}

cairn_verdict cairn_registry_unpin(cairn_registry *registry, uint64_t id) {
    return set_pinned(registry, id, false);
}

/* Backward-shift deletion: later entries of the probe sequence fill the gap, so no search ends
 * early. */
cairn_verdict cairn_registry_remove(cairn_registry *registry, uint64_t id) {
    const cairn_registry_entry *entry = lock_entry(registry, id);
    if (!entry)
        return not_found(registry);
    count_out(registry, entry);
    registry->count--;
    cairn_registry_entry *entries = registry->entries;
    size_t mask = registry->size - 1;
    size_t gap = (size_t)(entry - entries);
    for (size_t at = (gap + 1) & mask; entries[at].id != 0; at = (at + 1) & mask) {
        if (((at - home_of(entries[at].id, registry->size)) & mask) >= ((at - gap) & mask)) {
            entries[gap] = entries[at];
            gap = at;
        }
    }
    entries[gap].id = 0;
    return unlock(registry, CAIRN_VERDICT_OK);
}

static cairn_verdict move(cairn_registry *registry, uint64_t id, cairn_tier tier,
                          uint64_t home_address, uint64_t now, cairn_verdict wanted) {
    cairn_registry_entry *entry = lock_entry(registry, id);
    if (!entry)
        return not_found(registry);
    bool demotes = wanted == CAIRN_VERDICT_DEMOTED;
    if (!cairn_tier_name(tier) || (demotes ? tier <= entry->tier : tier >= entry->tier))
        return unlock(registry, CAIRN_VERDICT_INVALID);
    if (demotes && entry->pinned)
        return unlock(registry, CAIRN_VERDICT_REFUSED_HOTLOCK);
    if (!has_room(&registry->tiers[tier], entry->bytes))
        return unlock(registry, CAIRN_VERDICT_NO_BUDGET);
    count_out(registry, entry);
    entry->tier = tier;
    entry->home_address = home_address;
    entry->last_touched = now;
    count_in(registry, entry);
    return unlock(registry, wanted);
}

cairn_verdict cairn_registry_promote(cairn_registry *registry, uint64_t id, cairn_tier tier,
                                     uint64_t home_address, uint64_t now) {
    return move(registry, id, tier, home_address, now, CAIRN_VERDICT_PROMOTED);
}

cairn_verdict cairn_registry_demote(cairn_registry *registry, uint64_t id, cairn_tier tier,
                                    uint64_t home_address, uint64_t now) {
    return move(registry, id, tier, home_address, now, CAIRN_VERDICT_DEMOTED);
}

cairn_verdict cairn_registry_set_budget(cairn_registry *registry, cairn_tier tier, uint64_t bytes) {
    if (!registry || !cairn_tier_name(tier))
        return not_found(registry);
    pthread_mutex_lock(&registry->lock);
    registry->tiers[tier].budget = bytes;
    return unlock(registry, CAIRN_VERDICT_OK);
}

cairn_tier_figures cairn_registry_figures(cairn_registry *registry, cairn_tier tier) {
    __extension__ typedef unsigned __int128 wide;
    if (!registry || !cairn_tier_name(tier))
        return (cairn_tier_figures){0};
    pthread_mutex_lock(&registry->lock);
    cairn_tier_figures figures = registry->tiers[tier];
    pthread_mutex_unlock(&registry->lock);
    wide pressure = figures.budget ? (wide)figures.bytes * 1024 / figures.budget
                                   : (wide)(figures.bytes > 0) * UINT64_MAX;
    figures.pressure_q10 = pressure < UINT64_MAX ? (uint64_t)pressure : UINT64_MAX;
    return figures;
}

uint64_t cairn_registry_count(cairn_registry *registry) {
    if (!registry)
        return 0;
    pthread_mutex_lock(&registry->lock);
    uint64_t count = registry->count;
    pthread_mutex_unlock(&registry->lock);
    return count;
}

uint64_t cairn_registry_capacity(const cairn_registry *registry) {
    return registry ? registry->capacity : 0;
}
