/* The disk cache. An entry holds an object, its whole key and a checksum, and appears by a rename,
 * so processes share the cache with no lock. Any file may be deleted at any time. */
#ifndef CAIRN_CPU_JIT_CACHE_H
#define CAIRN_CPU_JIT_CACHE_H

#include "base/files.h"
#include "base/settings.h"

/* Far more than one batch of routines compiles to. */
#define CAIRN_MAX_OBJECT_BYTES ((size_t)256 << 20)

typedef struct cairn_cache {
    char folder[PATH_MAX]; /* empty if there is no usable cache */
    char work[PATH_MAX];   /* this build's own folder */
    int write_error;       /* 0, or why entries can at most be read */
    const cairn_jit_settings *settings;
} cairn_cache;

/* False if no work folder can be made. The settings must last until the cache is closed. */
bool cairn_cache_open(cairn_cache *cache, const cairn_jit_settings *settings);

/* Removes the work folder, and the entries used longest ago if the cache is over its limit. */
void cairn_cache_close(const cairn_cache *cache, bool has_grown);

/* The caller frees the object's data. */
bool cairn_cache_find(const cairn_cache *cache, cairn_bytes key, cairn_bytes *object);
bool cairn_cache_add(const cairn_cache *cache, cairn_bytes key, cairn_bytes object);

#endif
