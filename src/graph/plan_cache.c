/* An LRU cache from call signatures to the caller's plans. Entries are reference counted. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "graph/signature.h"

struct cairn_plan_entry {
    atomic_int references; /* one for the cache, and one for each caller that holds it */
    void *plan;
    void (*free_plan)(void *plan);
    int length;
    int64_t key[];
};

struct cairn_plan_cache {
    pthread_mutex_t lock;
    void (*free_plan)(void *plan);
    int count;
    cairn_plan_entry *entries[CAIRN_PLAN_CACHE_SIZE]; /* the most recently used first */
};

cairn_status cairn_plan_cache_create(void (*free_plan)(void *plan), cairn_plan_cache **out) {
    CAIRN_REQUIRE_POINTER(free_plan);
    CAIRN_REQUIRE_POINTER(out);
    cairn_plan_cache *self = calloc(1, sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("a cache of plans");
    pthread_mutex_init(&self->lock, NULL);
    self->free_plan = free_plan;
    *out = self;
    return CAIRN_OK;
}

void cairn_plan_cache_destroy(cairn_plan_cache *cache) {
    if (!cache)
        return;
    for (int i = 0; i < cache->count; i++)
        cairn_plan_entry_release(cache->entries[i]);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

/* The number of entries if none has this key. */
static int index_of(const cairn_plan_cache *cache, const int64_t *key, int length) {
    for (int i = 0; i < cache->count; i++) {
        const cairn_plan_entry *entry = cache->entries[i];
        if (entry->length == length && memcmp(entry->key, key, (size_t)length * sizeof *key) == 0)
            return i;
    }
    return cache->count;
}

/* Puts `entry` first. The entries before `index` move back, over the one that was there. */
static void put_first(cairn_plan_cache *cache, int index, cairn_plan_entry *entry) {
    for (; index > 0; index--)
        cache->entries[index] = cache->entries[index - 1];
    cache->entries[0] = entry;
}

cairn_plan_entry *cairn_plan_cache_find(cairn_plan_cache *cache, const cairn_signature *signature) {
    int length = 0;
    const int64_t *key = cairn_signature_key(signature, &length);
    pthread_mutex_lock(&cache->lock);
    int index = index_of(cache, key, length);
    cairn_plan_entry *found = index < cache->count ? cache->entries[index] : NULL;
    if (found) {
        atomic_fetch_add(&found->references, 1);
        put_first(cache, index, found);
    }
    pthread_mutex_unlock(&cache->lock);
    return found;
}

cairn_status cairn_plan_cache_add(cairn_plan_cache *cache, const cairn_signature *signature,
                                  void *plan, cairn_plan_entry **out) {
    int length = 0;
    const int64_t *key = cairn_signature_key(signature, &length);
    cairn_plan_entry *entry = malloc(sizeof *entry + (size_t)length * sizeof *key);
    if (!entry) {
        if (plan)
            cache->free_plan(plan);
        return CAIRN_NO_HEAP("a plan's key");
    }
    atomic_init(&entry->references, 2);
    entry->plan = plan;
    entry->free_plan = cache->free_plan;
    entry->length = length;
    memcpy(entry->key, key, (size_t)length * sizeof *key);

    pthread_mutex_lock(&cache->lock);
    int index = index_of(cache, key, length);
    if (index == CAIRN_PLAN_CACHE_SIZE)
        index--;
    cairn_plan_entry *evicted = index < cache->count ? cache->entries[index] : NULL;
    cache->count += !evicted;
    put_first(cache, index, entry);
    pthread_mutex_unlock(&cache->lock);
    /* Freeing a plan may wait for its replays, so it happens outside the lock. */
    cairn_plan_entry_release(evicted);
    *out = entry;
    return CAIRN_OK;
}

void *cairn_plan_entry_plan(const cairn_plan_entry *entry) {
    return entry->plan;
}

void cairn_plan_entry_release(cairn_plan_entry *entry) {
    if (!entry || atomic_fetch_sub(&entry->references, 1) > 1)
        return;
    if (entry->plan)
        entry->free_plan(entry->plan);
    free(entry);
}
