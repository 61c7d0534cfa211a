/* The origin's bytes are a list of **units**, each made from whole rows of the file: panels if it
 * is packed, and rows if it is widened. */
#include "gguf/origin.h"

#include <inttypes.h>
#include <stdlib.h>

#include "gguf/repack.h"
#include "gguf/rows.h"
#include "gguf/widen.h"
#include "memory/origins/user_file.h"
#include "runtime/from_origin.h"

enum {
    /* Of the file, at a time. A 2 MiB part takes two batches, with the panels that it cuts, and
     * each fits a bounce buffer. */
    BATCH_BYTES = 9 << 17,
    BATCH_ROWS = 1 << 14 /* bounds the lists of rows, where those are short */
};

typedef struct gguf_origin {
    cairn_origin origin;
    cairn_gguf_tensor tensor; /* which owns all that it points to */
    cairn_dtype dtype;
    int group;
    int64_t unit_rows, unit_bytes, units_per_matrix, units_per_batch;
} gguf_origin;

bool cairn_gguf_packed_format(int type, cairn_weight_format *out) {
    if (!cairn_gguf_can_widen(type) || !cairn_gguf_blocks[type].is_packable)
        return false;
    *out = cairn_gguf_blocks[type].format;
    return true;
}

/* A matrix's last panel may be short. */
static int64_t first_row_of(const gguf_origin *self, int64_t unit) {
    return unit / self->units_per_matrix * self->tensor.rows +
           unit % self->units_per_matrix * self->unit_rows;
}

static cairn_status fail_not_finite(const gguf_origin *self, int64_t row) {
    const bool is_packed = self->dtype == CAIRN_UINT8;
    return CAIRN_FAIL(
        CAIRN_INVALID_DATA,
        "%s is damaged or cut short: %sthe tensor %s %s. Download or convert it again",
        self->tensor.path, is_packed ? "a scale of " : "",
        cairn_gguf_source_of(&self->tensor, row)->name,
        is_packed ? "is NaN or infinite" : "holds NaN or infinity");
}

static cairn_status make_unit(const gguf_origin *self, int64_t unit, const uint8_t *const *rows,
                              float *scratch, char *to) {
    const cairn_gguf_tensor *tensor = &self->tensor;
    const int64_t first = first_row_of(self, unit);
    const cairn_gguf_type type = (cairn_gguf_type)cairn_gguf_source_of(tensor, first)->type;
    if (self->dtype == CAIRN_UINT8) {
        const cairn_gguf_packing packing = {type, self->group, tensor->columns,
                                            tensor->column_order};
        int bad =
            cairn_gguf_repack(&packing, rows, (int)(first_row_of(self, unit + 1) - first), to);
        return bad < 0 ? CAIRN_OK : fail_not_finite(self, first + bad);
    }
    const cairn_gguf_widening widening = {self->dtype, tensor->columns, tensor->column_order};
    bool is_finite = cairn_gguf_widen(&widening, type, rows[0], scratch, to);
    return is_finite || !tensor->must_be_finite ? CAIRN_OK : fail_not_finite(self, first);
}

typedef struct request {
    cairn_extent range;
    char *data;
    float *scratch;
    char *cut_unit; /* room for one that the range has only a part of */
} request;

static cairn_status read_units(const gguf_origin *self, const request *wanted, int64_t unit,
                               int64_t end) {
    const int64_t first = first_row_of(self, unit);
    cairn_gguf_batch batch;
    cairn_status status = cairn_gguf_read_rows(&self->tensor, self->origin.file, first,
                                               first_row_of(self, end) - first, &batch);
    for (; unit < end && status == CAIRN_OK; unit++) {
        const int64_t start = unit * self->unit_bytes;
        const int64_t begin = cairn_max(start, wanted->range.begin);
        const int64_t size = cairn_min(start + self->unit_bytes, wanted->range.end) - begin;
        const bool is_cut = size < self->unit_bytes;
        char *to = wanted->data + (begin - wanted->range.begin);
        status = make_unit(self, unit, batch.rows + (first_row_of(self, unit) - first),
                           wanted->scratch, is_cut ? wanted->cut_unit : to);
        if (is_cut && status == CAIRN_OK)
            memcpy(to, wanted->cut_unit + (begin - start), (size_t)size);
    }
    cairn_gguf_release_batch(&batch);
    return status;
}

static int64_t size_of(const gguf_origin *self) {
    return self->tensor.matrices * self->units_per_matrix * self->unit_bytes;
}

static cairn_status read_range(cairn_origin *origin, int64_t offset, int64_t size, char *data) {
    const gguf_origin *self = (gguf_origin *)origin;
    CAIRN_REQUIRE(offset >= 0 && size >= 0 && size <= size_of(self) - offset,
                  "%s: the tensor %s has no %" PRId64 " bytes at %" PRId64, self->tensor.path,
                  self->tensor.sources[0].name, size, offset);
    const int64_t floats = self->dtype == CAIRN_UINT8 ? 0 : 2 * self->tensor.columns;
    float *scratch = malloc((size_t)floats * sizeof(float) + (size_t)self->unit_bytes);
    if (!scratch)
        return CAIRN_NO_HEAP("a GGUF file's rows");
    const request wanted = {{offset, offset + size}, data, scratch, (char *)(scratch + floats)};
    const int64_t end = cairn_ceil_div(offset + size, self->unit_bytes);
    cairn_status status = CAIRN_OK;
    for (int64_t unit = offset / self->unit_bytes; unit < end && status == CAIRN_OK;
         unit += self->units_per_batch)
        status = read_units(self, &wanted, unit, cairn_min(unit + self->units_per_batch, end));
    free(scratch);
    return status;
}

static void close_origin(cairn_origin *origin) {
    cairn_origin_drop(origin->file);
    free(origin);
}

static cairn_status check_packing(const cairn_gguf_tensor *tensor, int group,
                                  cairn_weight_format *format) {
    const cairn_gguf_source *source = tensor->sources;
    for (int i = 0; i < tensor->source_count; i++)
        CAIRN_REQUIRE(source[i].type == source->type &&
                          cairn_gguf_packed_format(source->type, format),
                      "%s: the tensor %s cannot stay packed", tensor->path, source[i].name);
    bool fits = group >= CAIRN_CHUNK && format->group % group == 0;
    const int64_t *order = tensor->column_order;
    for (int64_t i = 0; order && fits && i < tensor->columns; i++)
        fits = i % group ? order[i] == order[i - 1] + 1 : order[i] % group == 0;
    CAIRN_REQUIRE(fits, "%s: the tensor %s cannot be packed in groups of %d", tensor->path,
                  source->name, group);
    format->group = group;
    return CAIRN_OK;
}

/* Copies bytes to the end of what is in use. With no memory yet, it only counts them. */
static void *append(char *memory, size_t *used, const void *bytes, size_t size) {
    void *place = memory && bytes ? memcpy(memory + *used, bytes, size) : NULL;
    *used += bytes ? (size_t)cairn_round_up((int64_t)size, sizeof(int64_t)) : 0;
    return place;
}

/* Puts a deep copy of the tensor after the origin, and gives the size of both. */
static size_t copy_tensor(gguf_origin *self, const cairn_gguf_tensor *given) {
    char *memory = (char *)self;
    size_t used = sizeof *self;
    cairn_gguf_tensor copy = *given;
    cairn_gguf_source *sources =
        append(memory, &used, given->sources, (size_t)given->source_count * sizeof *sources);
    for (int i = 0; i < given->source_count; i++) {
        const char *name = given->sources[i].name;
        name = append(memory, &used, name, strlen(name) + 1);
        if (sources)
            sources[i].name = name;
    }
    copy.sources = sources;
    copy.path = append(memory, &used, given->path, strlen(given->path) + 1);
    copy.runs = append(memory, &used, given->runs, (size_t)given->run_count * sizeof *copy.runs);
    copy.column_order =
        append(memory, &used, given->column_order, (size_t)given->columns * sizeof(int64_t));
    if (self)
        self->tensor = copy;
    return used;
}

static cairn_status open_on(cairn_origin *file, const cairn_gguf_tensor *tensor, cairn_dtype dtype,
                            int group, gguf_origin **out) {
    const bool is_packed = dtype == CAIRN_UINT8;
    cairn_weight_format format = {0};
    CAIRN_TRY(cairn_gguf_check_tensor(tensor, file));
    if (is_packed)
        CAIRN_TRY(check_packing(tensor, group, &format));
    gguf_origin *self = malloc(copy_tensor(NULL, tensor));
    if (!self)
        return CAIRN_NO_HEAP("a GGUF file's tensor");
    *self = (gguf_origin){.origin = {read_range, close_origin, cairn_origin_hold(file), 1},
                          .dtype = dtype,
                          .group = group,
                          .unit_rows = is_packed ? CAIRN_PANEL_ROWS : 1,
                          .unit_bytes = is_packed ? cairn_panel_bytes(&format, tensor->columns)
                                                  : tensor->columns * cairn_dtype_bytes(dtype)};
    copy_tensor(self, tensor);
    int64_t rows = BATCH_ROWS;
    for (int i = 0; i < tensor->source_count; i++) {
        const cairn_gguf_type type = (cairn_gguf_type)tensor->sources[i].type;
        rows = cairn_min(rows, BATCH_BYTES / cairn_gguf_row_bytes(type, tensor->columns));
    }
    self->units_per_batch = cairn_max(rows / self->unit_rows, 1);
    self->units_per_matrix = cairn_ceil_div(tensor->rows, self->unit_rows);
    *out = self;
    return CAIRN_OK;
}

cairn_status cairn_gguf_open(const cairn_gguf_tensor *tensor, cairn_dtype dtype, int group,
                             cairn_origin **out, int64_t *out_size) {
    CAIRN_REQUIRE_POINTER(tensor);
    CAIRN_REQUIRE_POINTER(tensor->path);
    cairn_origin *file;
    CAIRN_TRY(cairn_user_file_open(tensor->path, &file));
    gguf_origin *self = NULL;
    cairn_status status = open_on(file, tensor, dtype, group, &self);
    cairn_origin_drop(file);
    CAIRN_TRY(status);
    *out = &self->origin;
    *out_size = size_of(self);
    return CAIRN_OK;
}

static cairn_status load(cairn_stream *stream, const cairn_tensor *out,
                         const cairn_gguf_tensor *tensor, int group) {
    cairn_origin *origin;
    int64_t size;
    CAIRN_TRY(cairn_gguf_open(tensor, out->dtype, group, &origin, &size));
    cairn_status status =
        cairn_view_count(out) * cairn_dtype_bytes(out->dtype) == size
            ? cairn_fill_from_origin(stream, out, origin, 0)
            : CAIRN_FAIL(CAIRN_INVALID_ARGUMENT,
                         "%s: the tensor %s takes %" PRId64 " bytes, unlike %s %s", tensor->path,
                         tensor->sources[0].name, size, cairn_dtype_name(out->dtype),
                         CAIRN_SHAPE_OF(out));
    cairn_origin_drop(origin);
    return status;
}

cairn_status cairn_gguf_load_packed(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_gguf_tensor *tensor, int group) {
    CAIRN_TRY(cairn_check_view(__func__, out));
    CAIRN_REQUIRE(out->dtype == CAIRN_UINT8, "%s: a packed weight is uint8, not %s", __func__,
                  cairn_dtype_name(out->dtype));
    return load(stream, out, tensor, group);
}

cairn_status cairn_gguf_load_widened(cairn_stream *stream, const cairn_tensor *out,
                                     const cairn_gguf_tensor *tensor) {
    CAIRN_TRY(cairn_check_view(__func__, out));
    CAIRN_REQUIRE(cairn_dtype_is_float(out->dtype), "%s: %s is not a float dtype", __func__,
                  cairn_dtype_name(out->dtype));
    return load(stream, out, tensor, 0);
}
