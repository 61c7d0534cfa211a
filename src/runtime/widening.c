#include "runtime/widening.h"

#include <stdlib.h>
#include <string.h>

#include "cpu/simd/isa.h"
#include "memory/bounce.h"

enum { NARROW = 2, WIDE = 4, STRIP = 1024 };

typedef struct widening {
    cairn_origin origin;
    cairn_origin *source;
    int64_t start;
    cairn_dtype dtype;
} widening;

/* `narrow` starts with the element that holds byte `offset`. Strips are widened whole, since the
 * loop for a vector's remainder treats a signalling NaN differently. */
static void widen(const widening *self, const char *narrow, int64_t offset, int64_t size,
                  char *data) {
    float strip[STRIP];
    for (int64_t lead = offset % WIDE; size > 0; lead = 0, narrow += sizeof strip / 2) {
        const int64_t taken = cairn_min(size, (int64_t)sizeof strip - lead);
        const cairn_grid run = cairn_run_of(STRIP, 1);
        cairn_cpu_isa->transfers->load[self->dtype](strip, narrow, &run);
        memcpy(data, (char *)strip + lead, (size_t)taken);
        data += taken;
        size -= taken;
    }
}

static cairn_status read_widened(cairn_origin *origin, int64_t offset, int64_t size, char *data) {
    const widening *self = (const widening *)origin;
    char *narrow = NULL;
    cairn_status status = cairn_bounce_take(&narrow);
    for (int64_t done = 0, taken = 0; status == CAIRN_OK && done < size; done += taken) {
        taken = cairn_min(size - done, CAIRN_HUGE_PAGE);
        const int64_t first = (offset + done) / WIDE;
        const int64_t count = cairn_ceil_div(offset + done + taken, WIDE) - first;
        status =
            self->source->read(self->source, self->start + first * NARROW, count * NARROW, narrow);
        if (status == CAIRN_OK)
            widen(self, narrow, offset + done, taken, data + done);
    }
    cairn_bounce_give_back(narrow);
    return status;
}

static void close_widening(cairn_origin *origin) {
    cairn_origin_drop(((widening *)origin)->source);
    free(origin);
}

/* Only a view as another dtype could widen twice, and a chain of those would have no bound. */
cairn_status cairn_widen_origin(cairn_origin *source, int64_t start, cairn_dtype dtype,
                                cairn_origin **out) {
    if (source->read == read_widened)
        return CAIRN_FAIL(CAIRN_UNSUPPORTED, "the bytes have been widened already");
    widening *self = malloc(sizeof *self);
    if (!self)
        return CAIRN_NO_HEAP("an origin");
    *self = (widening){
        {read_widened, close_widening, source->file, 1}, cairn_origin_hold(source), start, dtype};
    *out = &self->origin;
    return CAIRN_OK;
}
