/* A hash table of pointers to things that hold their own keys. It takes no lock. */
#ifndef CAIRN_BASE_TABLE_H
#define CAIRN_BASE_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

/* Zero is its initial state. */
typedef struct cairn_table {
    size_t count, capacity;
    struct cairn_table_entry *entries;
} cairn_table;

typedef bool (*cairn_table_match)(const void *item, const void *key);

/* NULL if no item matches. */
void *cairn_table_find(const cairn_table *table, uint64_t hash, cairn_table_match matches,
                       const void *key);

/* Adds `item`, in the place of one that matches `key` if there is one. */
cairn_status cairn_table_put(cairn_table *table, uint64_t hash, cairn_table_match matches,
                             const void *key, void *item);

/* The items are left alone. */
void cairn_table_clear(cairn_table *table);

/* Each step can be undone, so a change to any one word changes the result. */
static inline uint64_t cairn_hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
    return hash ^ hash >> 32;
}

uint64_t cairn_hash_bytes(uint64_t hash, const void *bytes, size_t size);

#endif
