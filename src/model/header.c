#include "model/header.h"

#include <stdlib.h>

#if CAIRN_HAVE_JANSSON
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "memory/origins/user_file.h"

enum { LENGTH_BYTES = 8 };

static const char metadata_key[] = "__metadata__";
static const char version_key[] = "cairn_model_version";
static const char *const dtype_names[CAIRN_DTYPE_COUNT] = {"BOOL", "U8",  "I8",   "I16", "I32",
                                                           "I64",  "F16", "BF16", "F32", "F64"};

static cairn_status read_json(cairn_origin *file, cairn_header *self) {
    const int64_t size = cairn_user_file_size(file);
    uint64_t length = 0;
    CAIRN_REQUIRE(size > LENGTH_BYTES, "it is cut short, at %" PRId64 " bytes", size);
    CAIRN_TRY(file->read(file, 0, LENGTH_BYTES, (char *)&length));
    CAIRN_REQUIRE(length <= CAIRN_MOST_HEADER_BYTES,
                  "it does not start with a safetensors header of at most %d MiB",
                  CAIRN_MOST_HEADER_BYTES >> 20);
    CAIRN_REQUIRE((int64_t)length <= size - LENGTH_BYTES, "it is cut short, inside its header");
    self->bytes = (cairn_bytes){malloc(LENGTH_BYTES + length), LENGTH_BYTES + length};
    if (!self->bytes.data)
        return CAIRN_NO_HEAP("a file's header");
    CAIRN_TRY(file->read(file, 0, (int64_t)self->bytes.size, self->bytes.data));
    json_error_t error;
    self->json =
        json_loadb(self->bytes.data + LENGTH_BYTES, length, JSON_REJECT_DUPLICATES, &error);
    if (!self->json && json_error_code(&error) == json_error_out_of_memory)
        return CAIRN_NO_HEAP("a file's header");
    CAIRN_REQUIRE(self->json, "its header is damaged: %s", error.text);
    CAIRN_REQUIRE(json_is_object(self->json), "its header is not a JSON object");
    return CAIRN_OK;
}

static cairn_status read_version(cairn_header *self) {
    const json_t *given = json_object_get(json_object_get(self->json, metadata_key), version_key);
    if (!given)
        return CAIRN_OK;
    char *end = NULL;
    const long version = json_is_string(given) ? strtol(json_string_value(given), &end, 10) : 0;
    CAIRN_REQUIRE(version > 0 && *end == '\0', "its version is damaged");
    self->version = (int)cairn_min(version, INT_MAX);
    return CAIRN_OK;
}

static cairn_status read_tensor(const char *name, json_t *entry, int64_t first_byte,
                                cairn_stored_tensor *out) {
    const char *dtype = NULL;
    json_t *shape = NULL;
    json_int_t begin = 0;
    json_int_t end = 0;
    CAIRN_REQUIRE(json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &shape,
                              "data_offsets", &begin, &end) == 0 &&
                      json_is_array(shape) && json_array_size(shape) <= CAIRN_MAX_RANK,
                  "its header has no dtype, shape of up to %d axes, and offsets for \"%s\"",
                  CAIRN_MAX_RANK, name);
    cairn_tensor view = {.rank = (int)json_array_size(shape)};
    while (cairn_dtype_is_known(view.dtype) && strcmp(dtype, dtype_names[view.dtype]) != 0)
        view.dtype++;
    CAIRN_REQUIRE(cairn_dtype_is_known(view.dtype), "\"%s\" has the dtype %s, which Cairn lacks",
                  name, dtype);
    for (int axis = 0; axis < view.rank; axis++) {
        const json_t *size = json_array_get(shape, (size_t)axis);
        view.shape[axis] = json_is_integer(size) ? json_integer_value(size) : -1;
    }
    CAIRN_TRY(cairn_check_shape(name, view.rank, view.shape));
    CAIRN_REQUIRE(begin >= 0 && begin <= CAIRN_MAX_ELEMENTS &&
                      end == begin + cairn_dense_bytes(&view),
                  "the offsets of \"%s\" do not fit its shape", name);
    cairn_set_dense_strides(&view);
    *out = (cairn_stored_tensor){{name, view}, first_byte + begin};
    return CAIRN_OK;
}

/* Empty tensors come before the one that starts where they lie. */
static int by_start(const void *one, const void *other) {
    const cairn_stored_tensor *a = one;
    const cairn_stored_tensor *b = other;
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    return (cairn_view_count(&a->named.tensor) > 0) - (cairn_view_count(&b->named.tensor) > 0);
}

static cairn_status index_tensors(cairn_header *self, int64_t file_size) {
    int64_t end = (int64_t)self->bytes.size;
    qsort(self->tensors, (size_t)self->count, sizeof *self->tensors, by_start);
    self->places = json_object();
    for (int i = 0; i < self->count; i++) {
        const cairn_named_tensor *own = &self->tensors[i].named;
        CAIRN_REQUIRE(self->tensors[i].start == end,
                      "\"%s\" does not start where the tensor before it ends", own->name);
        end += cairn_dense_bytes(&own->tensor);
        if (json_object_set_new(self->places, own->name, json_integer(i)) != 0)
            return CAIRN_NO_HEAP("a file's header");
    }
    CAIRN_REQUIRE(end == file_size, "it %s: it has %" PRId64 " bytes, and should have %" PRId64,
                  file_size < end ? "is cut short" : "is too long", file_size, end);
    return CAIRN_OK;
}

cairn_status cairn_header_read(cairn_origin *file, cairn_header *out) {
    CAIRN_TRY(read_json(file, out));
    CAIRN_TRY(read_version(out));
    const char *name = NULL;
    json_t *entry = NULL;
    out->tensors = calloc(json_object_size(out->json) + 1, sizeof *out->tensors);
    if (!out->tensors)
        return CAIRN_NO_HEAP("a file's header");
    json_object_foreach(out->json, name, entry) {
        if (strcmp(name, metadata_key) != 0)
            CAIRN_TRY(
                read_tensor(name, entry, (int64_t)out->bytes.size, &out->tensors[out->count++]));
    }
    return index_tensors(out, cairn_user_file_size(file));
}

const cairn_stored_tensor *cairn_header_find(const cairn_header *header, const char *name) {
    const json_t *place = json_object_get(header->places, name);
    return place ? &header->tensors[json_integer_value(place)] : NULL;
}

void cairn_header_clear(cairn_header *header) {
    json_decref(header->json);
    json_decref(header->places);
    free(header->bytes.data);
    free(header->tensors);
    *header = (cairn_header){0};
}

static cairn_status add_tensor(json_t *header, const cairn_named_tensor *own, int64_t begin) {
    const cairn_tensor *view = &own->tensor;
    CAIRN_REQUIRE(strcmp(own->name, metadata_key) != 0 && !json_object_get(header, own->name),
                  "the name \"%s\" is taken", own->name);
    json_t *shape = json_array();
    int failed = 0;
    for (int axis = 0; axis < view->rank; axis++)
        failed |= json_array_append_new(shape, json_integer(view->shape[axis]));
    json_t *entry =
        json_pack("{s:s, s:o, s:[II]}", "dtype", dtype_names[view->dtype], "shape", shape,
                  "data_offsets", (json_int_t)begin, (json_int_t)begin + cairn_dense_bytes(view));
    if (!entry || failed) {
        json_decref(entry);
        return CAIRN_NO_HEAP("a file's header");
    }
    CAIRN_REQUIRE(json_object_set_new(header, own->name, entry) == 0,
                  "the name \"%s\" is not UTF-8", own->name);
    return CAIRN_OK;
}

static cairn_status fill(json_t *header, const cairn_named_tensor *tensors, int count,
                         int version) {
    char number[16];
    snprintf(number, sizeof number, "%d", version);
    if (!header || (version > 0 && json_object_set_new(header, metadata_key,
                                                       json_pack("{s:s}", version_key, number))))
        return CAIRN_NO_HEAP("a file's header");
    int64_t begin = 0;
    for (const cairn_named_tensor *own = tensors; own < tensors + count; own++) {
        CAIRN_TRY(add_tensor(header, own, begin));
        begin += cairn_dense_bytes(&own->tensor);
    }
    return CAIRN_OK;
}

/* Spaces pad it, so that the first tensor is aligned. */
static cairn_status print(const json_t *header, cairn_bytes *out) {
    const size_t size = json_dumpb(header, NULL, 0, JSON_COMPACT);
    const uint64_t length = (uint64_t)cairn_round_up((int64_t)size, LENGTH_BYTES);
    CAIRN_REQUIRE(length <= CAIRN_MOST_HEADER_BYTES, "the header would be over %d MiB",
                  CAIRN_MOST_HEADER_BYTES >> 20);
    char *bytes = size > 0 ? malloc(LENGTH_BYTES + length) : NULL;
    if (!bytes || json_dumpb(header, bytes + LENGTH_BYTES, size, JSON_COMPACT) != size) {
        free(bytes);
        return CAIRN_NO_HEAP("a file's header");
    }
    memcpy(bytes, &length, LENGTH_BYTES);
    memset(bytes + LENGTH_BYTES + size, ' ', length - size);
    *out = (cairn_bytes){bytes, LENGTH_BYTES + length};
    return CAIRN_OK;
}

cairn_status cairn_header_make(const cairn_named_tensor *tensors, int count, int version,
                               cairn_bytes *out) {
    json_t *header = json_object();
    cairn_status status = fill(header, tensors, count, version);
    if (status == CAIRN_OK)
        status = print(header, out);
    json_decref(header);
    return status;
}
#else
static cairn_status fail_without_library(void) {
    return CAIRN_FAIL(CAIRN_UNSUPPORTED, "this build of Cairn cannot use model files: install "
                                         "Jansson (libjansson-dev), and build it again");
}

cairn_status cairn_header_read(cairn_origin *file, cairn_header *out) {
    (void)file, (void)out;
    return fail_without_library();
}

const cairn_stored_tensor *cairn_header_find(const cairn_header *header, const char *name) {
    (void)header, (void)name;
    return NULL;
}

void cairn_header_clear(cairn_header *header) {
    (void)header;
}

cairn_status cairn_header_make(const cairn_named_tensor *tensors, int count, int version,
                               cairn_bytes *out) {
    (void)tensors, (void)count, (void)version, (void)out;
    return fail_without_library();
}
#endif
