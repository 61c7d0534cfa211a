#include "base/table.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 64 };

typedef struct cairn_table_entry {
    uint64_t hash;
    void *item;
} entry;

/* The entry that matches, or the empty one where it would go. If `matches` is NULL, always an
 * empty one. */
static entry *probe(const cairn_table *table, uint64_t hash, cairn_table_match matches,
                    const void *key) {
    for (size_t at = hash;; at++) {
        entry *found = &table->entries[at & (table->capacity - 1)];
        if (!found->item || (matches && found->hash == hash && matches(found->item, key)))
            return found;
    }
}

void *cairn_table_find(const cairn_table *table, uint64_t hash, cairn_table_match matches,
                       const void *key) {
    return table->entries ? probe(table, hash, matches, key)->item : NULL;
}

static bool grow(cairn_table *table) {
    size_t capacity = table->entries ? 2 * table->capacity : FIRST_CAPACITY;
    entry *entries = calloc(capacity, sizeof *entries);
    if (!entries)
        return false;
    const cairn_table larger = {table->count, capacity, entries};
    for (size_t i = 0; table->entries && i < table->capacity; i++)
        if (table->entries[i].item)
            *probe(&larger, table->entries[i].hash, NULL, NULL) = table->entries[i];
    free(table->entries);
    table->entries = entries;
    table->capacity = capacity;
    return true;
}

cairn_status cairn_table_put(cairn_table *table, uint64_t hash, cairn_table_match matches,
                             const void *key, void *item) {
    if ((!table->entries || 2 * table->count >= table->capacity) && !grow(table))
        return CAIRN_NO_HEAP("a table");
    entry *place = probe(table, hash, matches, key);
    table->count += !place->item;
    *place = (entry){hash, item};
    return CAIRN_OK;
}

void cairn_table_clear(cairn_table *table) {
    free(table->entries);
    *table = (cairn_table){0};
}

uint64_t cairn_hash_bytes(uint64_t hash, const void *bytes, size_t size) {
    uint64_t word = 0;
    size_t done = 0;
    for (; done + sizeof word <= size; done += sizeof word) {
        memcpy(&word, (const char *)bytes + done, sizeof word);
        hash = cairn_hash_word(hash, word);
    }
    word = 0;
    memcpy(&word, (const char *)bytes + done, size - done);
    return cairn_hash_word(cairn_hash_word(hash, word), size);
}
