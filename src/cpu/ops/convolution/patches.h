/* The inputs that a box of a convolution's output pixels reads, as an indirect matrix. Its rows are
 * the pixels, and K runs over channels and taps. It points into the input itself where it can, and
 * otherwise into a staged image. */
#ifndef CAIRN_CPU_OPS_CONVOLUTION_PATCHES_H
#define CAIRN_CPU_OPS_CONVOLUTION_PATCHES_H

#include "cpu/ops/convolution/kernel_choice.h"

typedef struct cairn_box {
    int64_t start[CAIRN_CHANNEL_AXIS], size[CAIRN_CHANNEL_AXIS];
} cairn_box;

static inline int64_t cairn_box_pixels(const int64_t *size) {
    return cairn_shape_count(CAIRN_CHANNEL_AXIS, size);
}

/* The boxes of `size` that cover an image, in row-major order. */
int64_t cairn_box_count(const int64_t *shape, const int64_t *size);
cairn_box cairn_box_at(const int64_t *shape, const int64_t *size, int64_t index);

/* Lists the box's pixels in row-major order. */
cairn_pixel_list cairn_list_pixels(cairn_pixel *pixels, const cairn_tensor *image,
                                   const cairn_box *box);

/* Gives the box as a matrix of pixels by channels, if its pixels are evenly spaced. */
bool cairn_box_as_matrix(const cairn_tensor *image, const cairn_box *box, cairn_matrix *out);

static inline cairn_channels cairn_channels_of(const cairn_tensor *view, int64_t first,
                                               int64_t count) {
    int64_t stride = view->strides[view->rank - 1];
    char *data = cairn_view_data(view);
    return (cairn_channels){data ? data + first * stride * cairn_dtype_bytes(view->dtype) : NULL,
                            view->dtype, stride, count};
}

/* Hands out whole cache lines of a thread's scratch memory, or with no memory only counts them. */
typedef struct cairn_carver {
    char *memory;
    size_t used;
} cairn_carver;

static inline void *cairn_carve(cairn_carver *carver, int64_t count, size_t size) {
    char *part = carver->memory ? carver->memory + carver->used : NULL;
    carver->used += (size_t)cairn_round_up(count * (int64_t)size, CAIRN_CACHE_LINE);
    return part;
}

typedef struct cairn_patches {
    const cairn_op *op;
    int64_t pitch; /* of the staged pixels */
    float *staged;
    int64_t depth, staged_pixels; /* the channels in a word, and all that the box stages */
    float *words;                 /* the staged image, or a copy with two channels in a word */
    int32_t *rows, *steps, *taps;
    cairn_pixel_list pixels; /* the staged pixels that are not padding */
    const float *in_place;   /* the box's first input, if nothing is staged */
} cairn_patches;

/* Takes memory for boxes of up to `size`, and up to `channels` at a time. */
void cairn_patches_carve(cairn_patches *self, const cairn_op *op, const int64_t *size,
                         int64_t channels, cairn_carver *carver);

/* Makes the offsets for a box, with so many channels along K. */
void cairn_patches_enter(cairn_patches *self, const cairn_box *box, int64_t channels);

/* The matrix for those of the input's channels from `first` on. It lasts until the next call. */
cairn_indirect_matrix cairn_patches_read(const cairn_patches *self, int64_t first,
                                         int64_t channels);

/* The part of a box whose windows meet no padding, which may be empty. */
cairn_box cairn_patches_interior(const cairn_op *op, cairn_box box);

/* The input that a box of an op with one tap reads, as a matrix, if it is one. */
bool cairn_patches_as_matrix(const cairn_op *op, const cairn_box *box, cairn_matrix *out);

#endif
