/* A model file's checksums. Its first tensor holds them: one for the header and the others
 * together, and then one for each **block** of the bytes that follow that tensor. */
#ifndef CAIRN_MODEL_CHECKSUMS_H
#define CAIRN_MODEL_CHECKSUMS_H

#include "base/arith.h"
#include "base/files.h"
#include "memory/origins/origin.h"

/* Small enough that a small tensor does not read many of its neighbours' bytes. */
enum { CAIRN_BLOCK_BYTES = 16 << 10 };

/* It is part of the format, so it depends on no library. */
uint64_t cairn_model_checksum(const char *bytes, size_t size);

/* How many a file has, if so many bytes follow them. */
static inline int64_t cairn_checksum_count(int64_t covered) {
    return 1 + cairn_ceil_div(covered, CAIRN_BLOCK_BYTES);
}

/* The first checksum. `header` is all of the file before them. */
uint64_t cairn_first_checksum(cairn_bytes header, const uint64_t *checksums, int64_t count);

/* Checks the header, and gives an origin with the file's own offsets, which checks each block that
 * it reads. It can read only what follows the checksums. */
cairn_status cairn_open_checked(cairn_origin *file, cairn_bytes header, int64_t count,
                                cairn_origin **out);

#endif
