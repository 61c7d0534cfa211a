#include "memory/pager/loads.h"

#include <string.h>

#include "base/spans.h"
#include "memory/bounce.h"
#include "memory/origins/user_file.h"
#include "memory/pager/copies.h"

static int64_t start_of(const cairn_part *part) {
    return part->data - part->page->address;
}

/* The bytes of the part that lie in the chunks [first, end), counted from its start. */
static cairn_extent bytes_in_chunks(const cairn_part *part, int first, int end) {
    return (cairn_extent){cairn_max(first * CAIRN_CHUNK_BYTES - start_of(part), 0),
                          cairn_min(end * CAIRN_CHUNK_BYTES - start_of(part), (int64_t)part->size)};
}

static uint64_t bytes_of_chunks(const cairn_part *part, cairn_chunks chunks) {
    int64_t size = 0;
    for (; chunks; chunks &= chunks - 1) {
        const int chunk = __builtin_ctzll(chunks);
        const cairn_extent bytes = bytes_in_chunks(part, chunk, chunk + 1);
        size += bytes.end - bytes.begin;
    }
    return (uint64_t)size;
}

/* What no run covers has never been written, and reads as 0 so that its checksum holds. */
static cairn_status read_runs(const cairn_backing *backing, cairn_extent bytes, char *data) {
    int64_t done = bytes.begin;
    for (const cairn_run *run = backing->runs; run < backing->runs + backing->count; run++) {
        const int64_t begin = cairn_max(run->at, bytes.begin);
        const int64_t end = cairn_min(run->at + run->size, bytes.end);
        if (begin >= end)
            continue;
        memset(data + done, 0, (size_t)(begin - done));
        CAIRN_TRY(run->origin->read(run->origin, run->offset + begin - run->at, end - begin,
                                    data + begin));
        done = end;
    }
    memset(data + done, 0, (size_t)(bytes.end - done));
    return CAIRN_OK;
}

static cairn_status check_files(const cairn_backing *backing) {
    for (int i = 0; i < backing->count; i++)
        if (i == 0 || backing->runs[i].origin->file != backing->runs[i - 1].origin->file)
            CAIRN_TRY(cairn_user_file_check(backing->runs[i].origin->file));
    return CAIRN_OK;
}

/* A chunk's first read is vouched for by its file's times, and each later one by its checksum. So a
 * file that was only touched still gives what has been read before. */
static cairn_status verify(const cairn_part *part, int first, int end, const char *data) {
    cairn_backing *backing = part->backing;
    if (cairn_chunks_between(first, end) & ~backing->summed)
        CAIRN_TRY(check_files(backing));
    for (int chunk = first; chunk < end; chunk++) {
        const cairn_extent bytes = bytes_in_chunks(part, chunk, chunk + 1);
        const uint64_t sum = cairn_checksum(data + bytes.begin, (size_t)(bytes.end - bytes.begin));
        uint64_t *kept = &backing->checksums[chunk - start_of(part) / CAIRN_CHUNK_BYTES];
        if ((backing->summed >> chunk & 1) && sum != *kept) {
            CAIRN_TRY(check_files(backing));
            return CAIRN_FAIL(CAIRN_INVALID_DATA, "%s gave other bytes than it did before",
                              cairn_user_file_path(backing->runs->origin->file));
        }
        *kept = sum;
        backing->summed |= UINT64_C(1) << chunk;
    }
    return CAIRN_OK;
}

static cairn_status read_chunks(const cairn_part *part, cairn_chunks chunks, char *data) {
    for (int first = 0, end = 0; first < CAIRN_CHUNKS_PER_PAGE; first = end + 1) {
        for (end = first; end < CAIRN_CHUNKS_PER_PAGE && (chunks >> end & 1);)
            end++;
        if (end == first)
            continue;
        const cairn_extent bytes = bytes_in_chunks(part, first, end);
        CAIRN_TRY(read_runs(part->backing, bytes, data));
        CAIRN_TRY(verify(part, first, end, data));
    }
    return CAIRN_OK;
}

static cairn_status read_origins(const cairn_part *part, cairn_chunks chunks, char *data) {
    const uint64_t size = bytes_of_chunks(part, chunks);
    part->owner->was_read = true;
    cairn_transfer_begin(false);
    int64_t began = cairn_span_begin();
    cairn_status status = read_chunks(part, chunks, data);
    if (began)
        cairn_span_write(began, CAIRN_TRACK_MOVES, "load from its file", size);
    cairn_transfer_end(false, status == CAIRN_OK ? size : 0);
    return status;
}

/* The rest of the bundle costs nothing more, and is likely to be needed soon. */
static void unbundle(const cairn_part *wanted, const char *bytes) {
    for (cairn_part *part = wanted->page->parts; part; part = part->next) {
        if (part->bundle != wanted->bundle || part->is_resident ||
            (part != wanted && part->owner->is_moving))
            continue;
        memcpy(part->data, bytes + part->offset_in_bundle, part->size);
        cairn_part_set_resident(part, true);
    }
}

/* With no `data`, into the page itself. */
static cairn_status read_bundle(const cairn_part *part, char *data, uint64_t task) {
    char *bounce = NULL;
    CAIRN_TRY(cairn_bounce_take(&bounce));
    cairn_status status = cairn_read_copy(part->bundle->parts, bounce, task);
    if (status == CAIRN_OK && data)
        memcpy(data, bounce + part->offset_in_bundle, part->size);
    else if (status == CAIRN_OK)
        unbundle(part, bounce);
    cairn_bounce_give_back(bounce);
    return status;
}

cairn_status cairn_read_part(const cairn_part *part, char *data, uint64_t task) {
    if (part->backing)
        return read_origins(part, cairn_chunks_of(part), data);
    return (part->bundle ? read_bundle : cairn_read_copy)(part, data, task);
}

static cairn_chunks absent_chunks(const cairn_part *part) {
    return part->is_resident ? part->missing : cairn_chunks_of(part);
}

uint64_t cairn_bytes_to_load(const cairn_part *part, cairn_chunks wanted) {
    if (!part->backing)
        return part->bundle ? part->bundle->size : part->size;
    return bytes_of_chunks(part, absent_chunks(part) & wanted);
}

cairn_status cairn_load_part(cairn_part *part, cairn_chunks wanted, uint64_t task) {
    if (part->bundle)
        return read_bundle(part, NULL, task);
    const cairn_chunks missing = absent_chunks(part);
    CAIRN_TRY(part->backing ? read_origins(part, missing & wanted, part->data)
                            : cairn_read_copy(part, part->data, task));
    cairn_part_set_resident(part, true);
    part->missing = part->backing ? missing & ~wanted : 0;
    return CAIRN_OK;
}
