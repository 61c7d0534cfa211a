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
    /* A part is split into planes this many bytes at a time, which keeps the work in the
     * cache. */
    STRIP = 256 << 10,
    /* The most that a part can take, with what zstd adds to bytes that it cannot shrink. */
    MOST_PACKED = CAIRN_HUGE_PAGE + (64 << 10)
};

typedef struct packed_extent {
    cairn_store_extent extent;
    cairn_block *block;
    uint32_t lengths[];
} packed_extent;

typedef struct codec_buffers {
    char packed[MOST_PACKED];
    unsigned char planes[STRIP];
} codec_buffers;

static size_t in_units(size_t size) {
    return (size_t)cairn_round_up((int64_t)size, CAIRN_IO_UNIT);
}

static cairn_status reserve(cairn_store *store, size_t size, int64_t parts,
                            cairn_store_extent **out) {
    cairn_block *block = NULL;
    size_t most = parts > 1 ? (size_t)parts * MOST_PACKED : size + (MOST_PACKED - CAIRN_HUGE_PAGE);
    CAIRN_TRY(cairn_spill_take((cairn_spill *)store, most, &block));
    packed_extent *own = calloc(1, sizeof *own + (size_t)parts * sizeof *own->lengths);
    if (!own) {
        cairn_spill_give_back((cairn_spill *)store, block);
        return CAIRN_NO_HEAP("a place in a spill file");
    }
    own->block = block;
    *out = &own->extent;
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

/* Each plane is a zstd frame, with statistics of its own. The last takes the bytes left over. */
static size_t plane_size(size_t strip, size_t plane) {
    return strip / PLANES + (plane == PLANES - 1 ? strip % PLANES : 0);
}

static cairn_status pack(codec_buffers *buffers, ZSTD_CCtx *context, cairn_slice slice,
                         size_t *length) {
    for (size_t done = 0; done < slice.size; done += STRIP) {
        size_t strip = (size_t)cairn_min((int64_t)(slice.size - done), STRIP);
        split_planes(buffers->planes, slice.data + done, strip);
        for (size_t plane = 0; plane < PLANES; plane++) {
            size_t made = ZSTD_compressCCtx(
                context, buffers->packed + *length, MOST_PACKED - *length,
                buffers->planes + plane * (strip / PLANES), plane_size(strip, plane), LEVEL);
            if (ZSTD_isError(made))
                return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "zstd: %s", ZSTD_getErrorName(made));
            *length += made;
        }
    }
    memset(buffers->packed + *length, 0, in_units(*length) - *length);
    return CAIRN_OK;
}

static cairn_status unpack(codec_buffers *buffers, ZSTD_DCtx *context, cairn_slice slice,
                           size_t length) {
    const char *frame = buffers->packed;
    for (size_t done = 0; done < slice.size; done += STRIP) {
        size_t strip = (size_t)cairn_min((int64_t)(slice.size - done), STRIP);
        for (size_t plane = 0; plane < PLANES; plane++) {
            size_t size = plane_size(strip, plane);
            size_t taken = ZSTD_findFrameCompressedSize(frame, length);
            if (ZSTD_isError(taken) ||
                ZSTD_decompressDCtx(context, buffers->planes + plane * (strip / PLANES), size,
                                    frame, taken) != size)
                return CAIRN_FAIL(CAIRN_INVALID_DATA, "the bytes came back damaged");
            frame += taken;
            length -= taken;
        }
        join_planes(slice.data + done, buffers->planes, strip);
    }
    return CAIRN_OK;
}

/* These buffers are mapped, because malloc would keep a set for each thread that had ever used
 * one. */
#define CODEC_BUFFERS_SIZE (2 * CAIRN_HUGE_PAGE)
_Static_assert(sizeof(codec_buffers) <= CODEC_BUFFERS_SIZE, "the buffers must fit their mapping");

static _Atomic(codec_buffers *) spares[2];

static codec_buffers *take_codec_buffers(void) {
    for (int i = 0; i < CAIRN_LENGTH(spares); i++) {
        codec_buffers *spare = atomic_exchange(&spares[i], NULL);
        if (spare)
            return spare;
    }
    return cairn_pages_map(CODEC_BUFFERS_SIZE, CAIRN_MAP_DEVICE);
}

static void give_back_codec_buffers(codec_buffers *buffers) {
    for (int i = 0; buffers && i < CAIRN_LENGTH(spares); i++)
        buffers = atomic_exchange(&spares[i], buffers);
    if (buffers)
        cairn_pages_unmap(buffers, CODEC_BUFFERS_SIZE);
}

static cairn_status write_slice(cairn_store_extent *extent, cairn_slice slice) {
    packed_extent *own = (packed_extent *)extent;
    codec_buffers *buffers = take_codec_buffers();
    ZSTD_CCtx *context = ZSTD_createCCtx();
    size_t length = 0;
    cairn_status status =
        buffers && context ? pack(buffers, context, slice, &length) : CAIRN_NO_HEAP("compression");
    if (status == CAIRN_OK)
        status =
            cairn_spill_write((cairn_spill *)extent->store, own->block,
                              (size_t)slice.index * MOST_PACKED, buffers->packed, in_units(length));
    if (status == CAIRN_OK)
        own->lengths[slice.index] = (uint32_t)length;
    ZSTD_freeCCtx(context);
    give_back_codec_buffers(buffers);
    return status;
}

static cairn_status read_slice(cairn_store_extent *extent, cairn_slice slice) {
    const packed_extent *own = (packed_extent *)extent;
    codec_buffers *buffers = take_codec_buffers();
    ZSTD_DCtx *context = ZSTD_createDCtx();
    size_t length = own->lengths[slice.index];
    cairn_status status =
        buffers && context
            ? cairn_spill_read((cairn_spill *)extent->store, own->block,
                               (size_t)slice.index * MOST_PACKED, buffers->packed, in_units(length))
            : CAIRN_NO_HEAP("compression");
    if (status == CAIRN_OK)
        status = unpack(buffers, context, slice, length);
    ZSTD_freeDCtx(context);
    give_back_codec_buffers(buffers);
    return status;
}

static void release(cairn_store_extent *extent) {
    cairn_spill_give_back((cairn_spill *)extent->store, ((packed_extent *)extent)->block);
    free(extent);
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
