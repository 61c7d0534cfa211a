/* Routines are compiled in batches, and looked up one by one. A bundle is the cache entry of one
 * batch. Each of its routines has a small entry that names it, unless it is the only one. */
#ifndef CAIRN_CPU_JIT_BUNDLE_H
#define CAIRN_CPU_JIT_BUNDLE_H

#include "cpu/jit/cache.h"

typedef struct cairn_bundle {
    cairn_bytes object;
    cairn_bytes texts; /* of its routines, in order, each with its terminating zero */
} cairn_bundle;

/* `context` is everything but the texts that affects the code: the prelude, the compiler and its
 * flags. A failure only loses the entry. */
void cairn_bundle_add(const cairn_cache *cache, cairn_bytes context, cairn_bundle bundle);

/* Gives the bundle that should hold the text. The caller frees `object.data`, and nothing else. */
bool cairn_bundle_find(const cairn_cache *cache, cairn_bytes context, const char *text,
                       cairn_bundle *out);

#endif
