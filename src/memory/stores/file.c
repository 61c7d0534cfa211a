/* NVME_MMAP and DISK: each buffer lies in a spill file as it does in memory. */
#include <string.h>
#include <sys/mman.h>

#include "base/arith.h"
#include "memory/stores/spill.h"

typedef struct file_extent {
    cairn_store_extent extent;
    cairn_block *block;
    void *mapped;
} file_extent;

static cairn_spill *spill_of(const cairn_store_extent *extent) {
    return (cairn_spill *)extent->store;
}

static cairn_status reserve(cairn_store *store, size_t size, int64_t parts,
                            cairn_store_extent **out) {
    (void)parts;
    cairn_block *block = NULL;
    CAIRN_TRY(cairn_spill_take((cairn_spill *)store, size, &block));
    file_extent *own = calloc(1, sizeof *own);
    if (!own) {
        cairn_spill_give_back((cairn_spill *)store, block);
        return CAIRN_NO_HEAP("a place in a spill file");
    }
    own->block = block;
    *out = &own->extent;
    return CAIRN_OK;
}

/* Moves bytes that fill only part of an I/O unit. The rest of the unit belongs to another buffer
 * in memory, and is padding in the file. */
static cairn_status move_ragged(file_extent *own, size_t offset, char *data, size_t size,
                                bool writes) {
    _Alignas(CAIRN_IO_UNIT) char unit[CAIRN_IO_UNIT] = {0};
    size_t lead = offset % CAIRN_IO_UNIT;
    cairn_spill *spill = spill_of(&own->extent);
    if (writes) {
        memcpy(unit + lead, data, size);
        return cairn_spill_write(spill, own->block, offset - lead, unit, sizeof unit);
    }
    CAIRN_TRY(cairn_spill_read(spill, own->block, offset - lead, unit, sizeof unit));
    memcpy(data, unit + lead, size);
    return CAIRN_OK;
}

static cairn_status move(cairn_store_extent *extent, cairn_slice slice, bool writes) {
    file_extent *own = (file_extent *)extent;
    for (size_t done = 0, size = 0; done < slice.size; done += size) {
        size_t offset = slice.offset + done;
        size_t left = slice.size - done;
        char *data = slice.data + done;
        size = left - left % CAIRN_IO_UNIT;
        if (offset % CAIRN_IO_UNIT != 0 || size == 0) {
            size =
                (size_t)cairn_min((int64_t)left, CAIRN_IO_UNIT - (int64_t)offset % CAIRN_IO_UNIT);
            CAIRN_TRY(move_ragged(own, offset, data, size, writes));
        } else if (writes) {
            CAIRN_TRY(cairn_spill_write(spill_of(extent), own->block, offset, data, size));
        } else {
            CAIRN_TRY(cairn_spill_read(spill_of(extent), own->block, offset, data, size));
        }
    }
    return CAIRN_OK;
}

static cairn_status write_slice(cairn_store_extent *extent, cairn_slice slice) {
    return move(extent, slice, true);
}

static cairn_status read_slice(cairn_store_extent *extent, cairn_slice slice) {
    return move(extent, slice, false);
}

static void release(cairn_store_extent *extent) {
    file_extent *own = (file_extent *)extent;
    if (own->mapped)
        munmap(own->mapped, own->block->size);
    cairn_spill_give_back(spill_of(extent), own->block);
    free(own);
}

static cairn_status locate(cairn_store_extent *extent, uint64_t *address) {
    file_extent *own = (file_extent *)extent;
    if (!own->mapped)
        CAIRN_TRY(cairn_spill_map(spill_of(extent), own->block, &own->mapped));
    *address = (uintptr_t)own->mapped;
    return CAIRN_OK;
}

cairn_status cairn_open_file_store(const char *folder, cairn_list *warnings, cairn_store **out) {
    static const cairn_store_kind kind = {.reserve = reserve,
                                          .write = write_slice,
                                          .read = read_slice,
                                          .release = release,
                                          .close = cairn_spill_close,
                                          .locate = locate};
    return cairn_spill_open(&kind, folder, warnings, out);
}
