#include "memory/pager/loads.h"

#include <string.h>

#include "base/spans.h"
#include "memory/bounce.h"
#include "memory/origins/user_file.h"
#include "memory/pager/chunks.h"
#include "memory/pager/copies.h"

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
static cairn_status verify(const cairn_part *part, cairn_chunks chunks, const char *data) {
    cairn_backing *backing = part->backing;
    const bool matches = cairn_checksums_match(part, chunks & backing->summed, data);
    if (!matches || (chunks & ~backing->summed))
        CAIRN_TRY(check_files(backing));
    if (!matches)
        return CAIRN_FAIL(CAIRN_INVALID_DATA, "%s gave other bytes than it did before",
                          cairn_user_file_path(backing->runs->origin->file));
    cairn_note_checksums(part, chunks & ~backing->summed, data);
    backing->summed |= chunks;
    return CAIRN_OK;
}

static cairn_status read_chunks(const cairn_part *part, cairn_chunks chunks, char *data) {
    while (chunks) {
        const cairn_chunks some = cairn_take_consecutive(&chunks);
        CAIRN_TRY(read_runs(part->backing, cairn_extent_of_chunks(part, some), data));
        CAIRN_TRY(verify(part, some, data));
    }
    return CAIRN_OK;
}

static cairn_status read_origins(const cairn_part *part, cairn_chunks chunks, char *data) {
    const uint64_t size = cairn_bytes_of_chunks(part, chunks);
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
    const cairn_part *whole = part->bundle->parts;
    cairn_status status = cairn_read_copy(whole, cairn_chunks_of(whole), bounce, task);
    if (status == CAIRN_OK && data)
        memcpy(data, bounce + part->offset_in_bundle, part->size);
    else if (status == CAIRN_OK)
        unbundle(part, bounce);
    cairn_bounce_give_back(bounce);
    return status;
}

static cairn_status read_own(const cairn_part *part, cairn_chunks chunks, char *data,
                             uint64_t task) {
    return part->backing ? read_origins(part, chunks, data)
                         : cairn_read_copy(part, chunks, data, task);
}

cairn_status cairn_read_part(const cairn_part *part, char *data, uint64_t task) {
    return part->bundle ? read_bundle(part, data, task)
                        : read_own(part, cairn_chunks_of(part), data, task);
}

static cairn_chunks absent_chunks(const cairn_part *part) {
    return part->is_resident ? part->missing : cairn_chunks_of(part);
}

static cairn_chunks chunks_to_load(const cairn_part *part, cairn_chunks wanted) {
    const bool reads_some = part->backing || part->owner->extents[part->copy]->store->kind->locate;
    return absent_chunks(part) & (reads_some ? wanted : CAIRN_ALL_CHUNKS);
}

uint64_t cairn_bytes_to_load(const cairn_part *part, cairn_chunks wanted) {
    return part->bundle ? part->bundle->size
                        : cairn_bytes_of_chunks(part, chunks_to_load(part, wanted));
}

cairn_status cairn_load_part(cairn_part *part, cairn_chunks wanted, uint64_t task) {
    if (part->bundle)
        return read_bundle(part, NULL, task);
    const cairn_chunks chunks = chunks_to_load(part, wanted);
    const cairn_chunks missing = absent_chunks(part) & ~chunks;
    CAIRN_TRY(read_own(part, chunks, part->data, task));
    cairn_part_set_resident(part, true);
    part->missing = missing;
    return CAIRN_OK;
}
