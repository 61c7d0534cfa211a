/* A page has 64 **chunks**, and this has a bit for each. A part can be loaded a chunk at a time, so
 * that one expert does not bring its neighbours with it. */
#ifndef CAIRN_MEMORY_PAGER_CHUNK_MASK_H
#define CAIRN_MEMORY_PAGER_CHUNK_MASK_H

#include <stdint.h>

#include "base/pages.h"

typedef uint64_t cairn_chunks;

enum { CAIRN_CHUNKS_PER_PAGE = 64 };
#define CAIRN_CHUNK_BYTES ((int64_t)CAIRN_HUGE_PAGE / CAIRN_CHUNKS_PER_PAGE)
#define CAIRN_ALL_CHUNKS UINT64_MAX

/* Those in [first, end), which is not empty. */
static inline cairn_chunks cairn_chunks_between(int64_t first, int64_t end) {
    return CAIRN_ALL_CHUNKS >> (CAIRN_CHUNKS_PER_PAGE - (end - first)) << first;
}

#endif
