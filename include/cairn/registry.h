/* A registry records where things lie in the eight memory tiers, and gives verdicts on
 * moves. It moves no bytes and needs no hardware: the caller supplies times and home addresses.
 *
 * Every call is safe from any thread, and takes constant time on average. A refusal changes
 * nothing. With a NULL registry, a verdict is CAIRN_VERDICT_NULL and a figure is 0. */
#ifndef CAIRN_REGISTRY_H
#define CAIRN_REGISTRY_H

#include <stdbool.h>
#include <stdint.h>

#include "cairn/status.h"

CAIRN_BEGIN_DECLS

/* Hottest first. */
typedef enum cairn_tier {
    CAIRN_VRAM_HOT = 0,
    CAIRN_VRAM_WARM = 1,
    CAIRN_RAM_HOT = 2,
    CAIRN_RAM_WARM = 3,
    CAIRN_NVME_MMAP = 4,
    CAIRN_DISK = 5,
    CAIRN_DISK_COMPRESSED = 6,
    CAIRN_NETWORK_PEER = 7
} cairn_tier;

#define CAIRN_TIER_COUNT 8

typedef enum cairn_verdict {
    CAIRN_VERDICT_OK = 0,
    CAIRN_VERDICT_PROMOTED = 1,
    CAIRN_VERDICT_DEMOTED = 2,
    CAIRN_VERDICT_NO_BUDGET = 3,
    CAIRN_VERDICT_REFUSED_HOTLOCK = 4, /* it is pinned */
    CAIRN_VERDICT_INVALID = 5,
    CAIRN_VERDICT_NULL = 6
} cairn_verdict;

/* As spelt above, less the prefix. NULL for a value that is not one of them. */
CAIRN_API const char *cairn_tier_name(cairn_tier tier);
CAIRN_API const char *cairn_verdict_name(cairn_verdict verdict);

static inline bool cairn_tier_is_gpu(cairn_tier tier) {
    return tier == CAIRN_VRAM_HOT || tier == CAIRN_VRAM_WARM;
}

static inline bool cairn_tier_is_cpu_memory(cairn_tier tier) {
    return tier == CAIRN_RAM_HOT || tier == CAIRN_RAM_WARM;
}

static inline bool cairn_tier_is_cold(cairn_tier tier) {
    return tier >= CAIRN_NVME_MMAP && tier <= CAIRN_NETWORK_PEER;
}

typedef struct cairn_registry cairn_registry;

typedef struct cairn_registry_entry {
    uint64_t id, bytes, home_address;
    uint64_t access_count; /* stops at its greatest value */
    uint64_t last_touched; /* by registering, touching or moving */
    cairn_tier tier;
    bool pinned;
} cairn_registry_entry;

/* `capacity` bounds the number of entries, and is at least 1. Budgets are in bytes. */
CAIRN_API cairn_status cairn_registry_create(uint64_t capacity,
                                             const uint64_t budgets[CAIRN_TIER_COUNT],
                                             cairn_registry **out);
CAIRN_API void cairn_registry_destroy(cairn_registry *registry);

/* INVALID for id 0, an id that is taken, an unknown tier, or a table that is full or cannot grow.
 */
CAIRN_API cairn_verdict cairn_registry_add(cairn_registry *registry, uint64_t id, cairn_tier tier,
                                           uint64_t bytes, uint64_t home_address, uint64_t now);

/* Copies the entry out, if there is one. `out` may be NULL. */
CAIRN_API bool cairn_registry_find(cairn_registry *registry, uint64_t id,
                                   cairn_registry_entry *out);

/* Each is INVALID for an unknown id. */
CAIRN_API cairn_verdict cairn_registry_touch(cairn_registry *registry, uint64_t id, uint64_t now);
CAIRN_API cairn_verdict cairn_registry_pin(cairn_registry *registry, uint64_t id);
CAIRN_API cairn_verdict cairn_registry_unpin(cairn_registry *registry, uint64_t id);
CAIRN_API cairn_verdict cairn_registry_remove(cairn_registry *registry, uint64_t id);

/* INVALID too unless the tier is hotter, or colder. A pin stops only a demotion. */
CAIRN_API cairn_verdict cairn_registry_promote(cairn_registry *registry, uint64_t id,
                                               cairn_tier tier, uint64_t home_address,
                                               uint64_t now);
CAIRN_API cairn_verdict cairn_registry_demote(cairn_registry *registry, uint64_t id,
                                              cairn_tier tier, uint64_t home_address, uint64_t now);

/* A budget may be set below what its tier holds, which then takes nothing more. */
CAIRN_API cairn_verdict cairn_registry_set_budget(cairn_registry *registry, cairn_tier tier,
                                                  uint64_t bytes);

typedef struct cairn_tier_figures {
    uint64_t budget, bytes, count;
    /* bytes * 1024 / budget, rounded down. With a budget of 0, it is 0 or the greatest value. */
    uint64_t pressure_q10;
} cairn_tier_figures;

/* All 0 for an unknown tier. */
CAIRN_API cairn_tier_figures cairn_registry_figures(cairn_registry *registry, cairn_tier tier);
CAIRN_API uint64_t cairn_registry_count(cairn_registry *registry);
CAIRN_API uint64_t cairn_registry_capacity(const cairn_registry *registry);

CAIRN_END_DECLS
#endif
