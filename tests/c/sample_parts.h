/* What the samples are written with. `self` is their `samples`. */
#ifndef CAIRN_TESTS_SAMPLE_PARTS_H
#define CAIRN_TESTS_SAMPLE_PARTS_H

#include "ir/view.h"
#include "samples.h"

#define RANKED(...)                                                                                \
    (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (const int64_t[]) {                 \
        __VA_ARGS__                                                                                \
    }
#define MAKE(out, dtype, ...) CAIRN_TRY(make(self, out, dtype, RANKED(__VA_ARGS__)))
#define AS(tensor, ...) reshaped(tensor, RANKED(__VA_ARGS__))

static inline cairn_status make(samples *self, cairn_tensor *out, cairn_dtype dtype, int rank,
                                const int64_t *shape) {
    CAIRN_TRY(cairn_tensor_allocate(self->stream, dtype, rank, shape, out));
    self->made[self->made_count++] = out->buffer;
    return CAIRN_OK;
}

static inline void free_down_to(samples *self, int count) {
    while (self->made_count > count)
        cairn_buffer_free(self->made[--self->made_count]);
}

/* The first elements of a row-major tensor. */
static inline cairn_tensor reshaped(cairn_tensor tensor, int rank, const int64_t *shape) {
    cairn_tensor view = cairn_view_dense(tensor.dtype, rank, shape);
    view.buffer = tensor.buffer;
    view.offset = tensor.offset;
    return view;
}

/* Adds a row-major result's first elements to y. */
static inline cairn_status keep(samples *self, const cairn_tensor *result) {
    const int64_t count = cairn_min(cairn_view_count(result), SAMPLE_SIZE);
    const cairn_tensor sums = AS(self->y, count);
    const cairn_tensor flat = AS(*result, count);
    const cairn_value pair[] = {cairn_tensor_value(&sums), cairn_tensor_value(&flat)};
    return cairn_map(self->stream, CAIRN_ADD, &sums, pair, 2);
}

#endif
