/* DISK_COMPRESSED: zstd over byte planes. A float's exponent repeats where its low bytes do not, so
 * each of the four bytes of a word goes to a plane of its own. That serves 16-bit floats too. */
#include "memory/stores/spill.h"

#if CAIRN_HAVE_ZSTD
#include <string.h>
#include <zstd.h>

#include "base/arith.h"
#include "base/pages.h"

enum {
    PLANES = 4,
    LEVEL = 1,
    /* Each plane is cut from this much at a time, which keeps the work in the cache. */
    STRIP = 256 << 10,
    /* The most that a part can take, with what zstd adds to bytes that it cannot shrink. */
    SLOT = CAIRN_HUGE_PAGE + (64 << 10)
};

typedef struct packed_room {
    cairn_store_extent room;
    cairn_block *block;
    uint32_t lengths[];
} packed_room;

typedef struct workshop {
    char packed[SLOT];
    unsigned char planes[STRIP];
} workshop;

static size_t in_units(size_t size) {
    return (size_t)cairn_round_up((int64_t)size, CAIRN_IO_UNIT);
}

static cairn_status reserve(cairn_store *store, size_t size, int64_t parts,
                            cairn_store_extent **out) {
    cairn_block *block = NULL;
    size_t most = parts > 1 ? (size_t)parts * SLOT : size + (SLOT - CAIRN_HUGE_PAGE);
    CAIRN_TRY(cairn_spill_take((cairn_spill *)store, most, &block));
    packed_room *own = calloc(1, sizeof *own + (size_t)parts * sizeof *own->lengths);
    if (!own) {
        cairn_spill_give_back((cairn_spill *)store, block);
        return CAIRN_NO_HEAP("a place in a spill file");
    }
    own->block = block;
    *out = &own->room;
    return CAIRN_OK;
}

static void split_planes(unsigned char *restrict planes, const char *restrict data, size_t size) {
    size_t words = size / PLANES;
#pragma omp simd
    for (size_t i = 0; i < words; i++)
        for (size_t plane = 0; plane < PLANES; plane++)
            planes[plane * words + i] = (unsigned char)data[i * PLANES + plane];
    memcpy(planes + words * PLANES, data + words * PLANES, size % PLANES);
}

static void join_planes(char *restrict data, const unsigned char *restrict planes, size_t size) {
    size_t words = size / PLANES;
#pragma omp simd
    for (size_t i = 0; i < words; i++)
        for (size_t plane = 0; plane < PLANES; plane++)
            data[i * PLANES + plane] = (char)planes[plane * words + i];
    memcpy(data + words * PLANES, planes + words * PLANES, size % PLANES);
}

/* Each plane is a frame, with statistics of its own. The last takes the bytes left over. */
static size_t plane_size(size_t strip, size_t plane) {
    return strip / PLANES + (plane == PLANES - 1 ? strip % PLANES : 0);
}

static cairn_status pack(workshop *shop, ZSTD_CCtx *context, cairn_slice slice, size_t *length) {
    for (size_t done = 0; done < slice.size; done += STRIP) {
        size_t strip = (size_t)cairn_min((int64_t)(slice.size - done), STRIP);
        split_planes(shop->planes, slice.data + done, strip);
        for (size_t plane = 0; plane < PLANES; plane++) {
            size_t made = ZSTD_compressCCtx(context, shop->packed + *length, SLOT - *length,
                                            shop->planes + plane * (strip / PLANES),
                                            plane_size(strip, plane), LEVEL);
            if (ZSTD_isError(made))
                return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "zstd: %s", ZSTD_getErrorName(made));
            *length += made;
        }
    }
    memset(shop->packed + *length, 0, in_units(*length) - *length);
    return CAIRN_OK;
}

static cairn_status unpack(workshop *shop, ZSTD_DCtx *context, cairn_slice slice, size_t length) {
    const char *frame = shop->packed;
    for (size_t done = 0; done < slice.size; done += STRIP) {
        size_t strip = (size_t)cairn_min((int64_t)(slice.size - done), STRIP);
        for (size_t plane = 0; plane < PLANES; plane++) {
            size_t size = plane_size(strip, plane);
            size_t taken = ZSTD_findFrameCompressedSize(frame, length);
            if (ZSTD_isError(taken) ||
                ZSTD_decompressDCtx(context, shop->planes + plane * (strip / PLANES), size, frame,
                                    taken) != size)
                return CAIRN_FAIL(CAIRN_INVALID_DATA, "the bytes came back damaged");
            frame += taken;
            length -= taken;
        }
        join_planes(slice.data + done, shop->planes, strip);
    }
    return CAIRN_OK;
}

/* Mapped, because malloc would keep one for each thread that has ever had one. */
#define WORKSHOP_SIZE (2 * CAIRN_HUGE_PAGE)
_Static_assert(sizeof(workshop) <= WORKSHOP_SIZE, "a workshop must fit its mapping");

static _Atomic(workshop *) spares[2];

static workshop *take_workshop(void) {
    for (int i = 0; i < CAIRN_LENGTH(spares); i++) {
        workshop *spare = atomic_exchange(&spares[i], NULL);
        if (spare)
            return spare;
    }
    return cairn_pages_map(WORKSHOP_SIZE, CAIRN_MAP_DEVICE);
}

static void put_by(workshop *shop) {
    for (int i = 0; shop && i < CAIRN_LENGTH(spares); i++)
        shop = atomic_exchange(&spares[i], shop);
    if (shop)
        cairn_pages_unmap(shop, WORKSHOP_SIZE);
}

static cairn_status write_slice(cairn_store_extent *room, cairn_slice slice) {
    packed_room *own = (packed_room *)room;
    workshop *shop = take_workshop();
    ZSTD_CCtx *context = ZSTD_createCCtx();
    size_t length = 0;
    cairn_status status =
        shop && context ? pack(shop, context, slice, &length) : CAIRN_NO_HEAP("compression");
    if (status == CAIRN_OK)
        status = cairn_spill_write((cairn_spill *)room->store, own->block,
                                   (size_t)slice.index * SLOT, shop->packed, in_units(length));
    if (status == CAIRN_OK)
        own->lengths[slice.index] = (uint32_t)length;
    ZSTD_freeCCtx(context);
    put_by(shop);
    return status;
}

static cairn_status read_slice(cairn_store_extent *room, cairn_slice slice) {
    const packed_room *own = (packed_room *)room;
    workshop *shop = take_workshop();
    ZSTD_DCtx *context = ZSTD_createDCtx();
    size_t length = own->lengths[slice.index];
    cairn_status status = shop && context ? cairn_spill_read((cairn_spill *)room->store, own->block,
                                                             (size_t)slice.index * SLOT,
                                                             shop->packed, in_units(length))
                                          : CAIRN_NO_HEAP("compression");
    if (status == CAIRN_OK)
        status = unpack(shop, context, slice, length);
    ZSTD_freeDCtx(context);
    put_by(shop);
    return status;
}

static void release(cairn_store_extent *room) {
    cairn_spill_give_back((cairn_spill *)room->store, ((packed_room *)room)->block);
    free(room);
}

cairn_status cairn_open_compressed_store(const char *folder, cairn_list *warnings,
                                         cairn_store **out) {
    static const cairn_store_kind kind = {.reserve = reserve,
                                          .write = write_slice,
                                          .read = read_slice,
                                          .release = release,
                                          .close = cairn_spill_close};
    return cairn_spill_open(&kind, folder, warnings, out);
}
#else
cairn_status cairn_open_compressed_store(const char *folder, cairn_list *warnings,
                                         cairn_store **out) {
    (void)folder, (void)warnings, (void)out;
    return CAIRN_FAIL(CAIRN_BAD_SETTING, "Cairn was built without zstd (libzstd-dev)");
}
#endif
