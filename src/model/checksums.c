#include "model/checksums.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "memory/origins/user_file.h"

enum { LANES = 4 };

typedef struct checked_file {
    cairn_origin origin;
    int64_t start; /* of the first block */
    uint64_t checksums[];
} checked_file;

/* Each step can be undone, so a change to any one word changes the result. */
static uint64_t mix(uint64_t sum, uint64_t word) {
    sum = (sum ^ word) * UINT64_C(0x9E3779B97F4A7C15);
    return sum ^ sum >> 32;
}

static void mix_lanes(uint64_t lanes[LANES], const char *bytes) {
    for (size_t lane = 0; lane < LANES; lane++) {
        uint64_t word = 0;
        memcpy(&word, bytes + lane * sizeof word, sizeof word);
        lanes[lane] = mix(lanes[lane], word);
    }
}

uint64_t cairn_model_checksum(const char *bytes, size_t size) {
    uint64_t lanes[LANES] = {1, 2, 3, 4};
    char last[sizeof lanes] = {0};
    const size_t whole = size - size % sizeof lanes;
    for (size_t at = 0; at < whole; at += sizeof lanes)
        mix_lanes(lanes, bytes + at);
    memcpy(last, bytes + whole, size - whole);
    mix_lanes(lanes, last);
    uint64_t sum = size;
    for (int lane = 0; lane < LANES; lane++)
        sum = mix(sum, lanes[lane]);
    return sum;
}

uint64_t cairn_first_checksum(cairn_bytes header, const uint64_t *checksums, int64_t count) {
    return mix(cairn_model_checksum(header.data, header.size),
               cairn_model_checksum((const char *)(checksums + 1),
                                    (size_t)(count - 1) * sizeof *checksums));
}

/* `begin` is where a block starts, and `end` is where one ends. */
static cairn_status read_blocks(const checked_file *self, int64_t begin, int64_t end, char *data) {
    cairn_origin *file = self->origin.file;
    CAIRN_TRY(file->read(file, begin, end - begin, data));
    for (int64_t at = begin; at < end; at += CAIRN_BLOCK_BYTES) {
        const size_t size = (size_t)cairn_min(end - at, CAIRN_BLOCK_BYTES);
        if (cairn_model_checksum(data + (at - begin), size) ==
            self->checksums[1 + (at - self->start) / CAIRN_BLOCK_BYTES])
            continue;
        CAIRN_TRY(cairn_user_file_check(file));
        return CAIRN_FAIL(CAIRN_INVALID_DATA,
                          "%s is damaged: the checksum of its bytes from %" PRId64 " on is wrong",
                          cairn_user_file_path(file), at);
    }
    return CAIRN_OK;
}

/* Whole blocks go straight to `data`, few enough at a time to be summed from the cache. */
static cairn_status read_checked(cairn_origin *origin, int64_t offset, int64_t size, char *data) {
    const checked_file *self = (const checked_file *)origin;
    char block[CAIRN_BLOCK_BYTES];
    for (int64_t taken = 0; size > 0; offset += taken, data += taken, size -= taken) {
        const int64_t lead = (offset - self->start) % CAIRN_BLOCK_BYTES;
        if (lead == 0 && size >= CAIRN_BLOCK_BYTES) {
            taken = cairn_min(size - size % CAIRN_BLOCK_BYTES, CAIRN_HUGE_PAGE);
            CAIRN_TRY(read_blocks(self, offset, offset + taken, data));
            continue;
        }
        const int64_t end = offset - lead + CAIRN_BLOCK_BYTES;
        CAIRN_TRY(read_blocks(self, offset - lead,
                              cairn_min(end, cairn_user_file_size(origin->file)), block));
        taken = cairn_min(size, end - offset);
        memcpy(data, block + lead, (size_t)taken);
    }
    return CAIRN_OK;
}

static void close_checked(cairn_origin *origin) {
    cairn_origin_drop(origin->file);
    free(origin);
}

cairn_status cairn_open_checked(cairn_origin *file, cairn_bytes header, int64_t count,
                                cairn_origin **out) {
    const int64_t size = count * (int64_t)sizeof(uint64_t);
    const int64_t start = (int64_t)header.size + size;
    CAIRN_REQUIRE(count == cairn_checksum_count(cairn_user_file_size(file) - start),
                  "it has the wrong number of checksums");
    checked_file *self = malloc(sizeof *self + (size_t)size);
    if (!self)
        return CAIRN_NO_HEAP("a model's checksums");
    self->origin = (cairn_origin){read_checked, close_checked, cairn_origin_hold(file), 1};
    self->start = start;
    cairn_status status = file->read(file, (int64_t)header.size, size, (char *)self->checksums);
    if (status == CAIRN_OK &&
        self->checksums[0] != cairn_first_checksum(header, self->checksums, count))
        status = CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, "its header is damaged: the checksum is wrong");
    if (status == CAIRN_OK)
        *out = &self->origin;
    else
        close_checked(&self->origin);
    return status;
}
