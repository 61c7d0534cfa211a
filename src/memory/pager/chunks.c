#include "memory/pager/chunks.h"

#include "base/table.h"

#if CAIRN_HAVE_XXHASH && defined(CAIRN_XXHASH_DISPATCHES)
#include <xxh_x86dispatch.h>
#elif CAIRN_HAVE_XXHASH
#include <xxhash.h>
#endif

static cairn_chunks lowest(cairn_chunks chunks) {
    return chunks & -chunks;
}

cairn_chunks cairn_take_consecutive(cairn_chunks *left) {
    const cairn_chunks taken = *left & ~(*left + lowest(*left));
    *left ^= taken;
    return taken;
}

cairn_extent cairn_extent_of_chunks(const cairn_part *part, cairn_chunks chunks) {
    const int64_t start = cairn_offset_in_page(part->data);
    const int64_t end = (CAIRN_CHUNKS_PER_PAGE - __builtin_clzll(chunks)) * CAIRN_CHUNK_BYTES;
    return (cairn_extent){cairn_max(__builtin_ctzll(chunks) * CAIRN_CHUNK_BYTES - start, 0),
                          cairn_min(end - start, (int64_t)part->size)};
}

uint64_t cairn_bytes_of_chunks(const cairn_part *part, cairn_chunks chunks) {
    int64_t size = 0;
    while (chunks) {
        const cairn_extent bytes = cairn_extent_of_chunks(part, cairn_take_consecutive(&chunks));
        size += bytes.end - bytes.begin;
    }
    return (uint64_t)size;
}

static uint64_t sum_lowest(const cairn_part *part, cairn_chunks chunks, const char *data) {
    const cairn_extent bytes = cairn_extent_of_chunks(part, lowest(chunks));
#if CAIRN_HAVE_XXHASH
    return XXH3_64bits(data + bytes.begin, (size_t)(bytes.end - bytes.begin));
#else
    return cairn_hash_bytes(0, data + bytes.begin, (size_t)(bytes.end - bytes.begin));
#endif
}

static uint64_t *kept_for_lowest(const cairn_part *part, cairn_chunks chunks) {
    const int64_t first = cairn_offset_in_page(part->data) / CAIRN_CHUNK_BYTES;
    return &part->checksums[__builtin_ctzll(chunks) - first];
}

void cairn_note_checksums(const cairn_part *part, cairn_chunks chunks, const char *data) {
    for (; chunks; chunks &= chunks - 1)
        *kept_for_lowest(part, chunks) = sum_lowest(part, chunks, data);
}

bool cairn_checksums_match(const cairn_part *part, cairn_chunks chunks, const char *data) {
    while (chunks && *kept_for_lowest(part, chunks) == sum_lowest(part, chunks, data))
        chunks &= chunks - 1;
    return chunks == 0;
}
