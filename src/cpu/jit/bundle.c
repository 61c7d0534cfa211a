/* A bundle's name is the hash of its routines' source texts, and its cache key is the context
 * followed by that name. It holds the shared object, the texts, and the object's size. Hashes only
 * find a bundle: it is used only if its whole context, and one of its texts, match exactly. */
#include "cpu/jit/bundle.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/table.h"

static uint64_t name_of(const char *texts, size_t size) {
    return cairn_hash_bytes(0, texts, size);
}

/* The caller frees the data, which is NULL if there is no memory. */
static cairn_bytes concatenate(const cairn_bytes *parts, int count) {
    cairn_bytes whole = {0};
    size_t size = 0;
    for (int i = 0; i < count; i++)
        size += parts[i].size;
    whole.data = malloc(size);
    for (int i = 0; whole.data && i < count; whole.size += parts[i++].size)
        memcpy(whole.data + whole.size, parts[i].data, parts[i].size);
    return whole;
}

static cairn_bytes key_of_bundle(cairn_bytes context, uint64_t name) {
    return concatenate((cairn_bytes[]){context, {(char *)&name, sizeof name}}, 2);
}

static cairn_bytes key_of_routine(cairn_bytes context, const char *text, uint64_t words[2]) {
    words[0] = name_of(context.data, context.size);
    words[1] = name_of(text, strlen(text) + 1);
    return (cairn_bytes){(char *)words, 2 * sizeof *words};
}

void cairn_bundle_add(const cairn_cache *cache, cairn_bytes context, cairn_bundle bundle) {
    uint64_t name = name_of(bundle.texts.data, bundle.texts.size);
    uint64_t object_size = bundle.object.size;
    const cairn_bytes parts[] = {
        bundle.object, bundle.texts, {(char *)&object_size, sizeof object_size}};
    cairn_bytes key = key_of_bundle(context, name);
    cairn_bytes value = concatenate(parts, CAIRN_LENGTH(parts));
    bool is_kept = key.data && value.data && cairn_cache_add(cache, key, value);
    free(key.data);
    free(value.data);
    const char *end = bundle.texts.data + bundle.texts.size;
    if (strlen(bundle.texts.data) + 1 == bundle.texts.size)
        return;
    for (const char *text = bundle.texts.data; is_kept && text < end; text += strlen(text) + 1)
        is_kept = cairn_cache_add(cache, key_of_routine(context, text, (uint64_t[2]){0}),
                                  (cairn_bytes){(char *)&name, sizeof name});
}

static bool unpack(cairn_bytes value, cairn_bundle *out) {
    uint64_t object_size = 0;
    if (value.size <= sizeof object_size)
        return false;
    size_t size = value.size - sizeof object_size;
    memcpy(&object_size, value.data + size, sizeof object_size);
    if (object_size >= size || value.data[size - 1] != '\0')
        return false;
    *out =
        (cairn_bundle){{value.data, object_size}, {value.data + object_size, size - object_size}};
    return true;
}

static bool find_named(const cairn_cache *cache, cairn_bytes context, uint64_t name,
                       cairn_bundle *out) {
    cairn_bytes value;
    cairn_bytes key = key_of_bundle(context, name);
    bool found = key.data && cairn_cache_find(cache, key, &value);
    free(key.data);
    if (!found || unpack(value, out))
        return found;
    free(value.data);
    return false;
}

bool cairn_bundle_find(const cairn_cache *cache, cairn_bytes context, const char *text,
                       cairn_bundle *out) {
    cairn_bytes value;
    uint64_t name = name_of(text, strlen(text) + 1);
    if (find_named(cache, context, name, out))
        return true;
    if (!cairn_cache_find(cache, key_of_routine(context, text, (uint64_t[2]){0}), &value))
        return false;
    bool is_name = value.size == sizeof name;
    if (is_name)
        memcpy(&name, value.data, sizeof name);
    free(value.data);
    return is_name && find_named(cache, context, name, out);
}
