/* One thread's loops for convolution. They work on a staged image: a copy of some pixels as floats,
 * with the channels of each pixel together, and with its padding written out. */
#ifndef CAIRN_CPU_SIMD_CONVOLUTION_KERNELS_H
#define CAIRN_CPU_SIMD_CONVOLUTION_KERNELS_H

#include "cpu/simd/isa.h"

/* A cache line of floats, and a whole number of vectors. */
enum { CAIRN_CHANNEL_BLOCK = 16 };

typedef struct cairn_pixel {
    int64_t place; /* its offset in the tensor */
    int64_t index; /* its number in the staged image */
} cairn_pixel;

typedef struct cairn_pixel_list {
    cairn_pixel *pixels;
    int64_t count;
} cairn_pixel_list;

/* Some consecutive channels of a tensor. `data` is the first one's, at place 0. */
typedef struct cairn_channels {
    char *data;
    cairn_dtype dtype;
    int64_t stride, count;
} cairn_channels;

/* to[i][c] = (the sum over k of x(i, k)[c] * factors[k][c]) + addend[i][c], for each channel c. x
 * and the factors have whole blocks of channels. The addend may be NULL, or `to`. */
typedef struct cairn_depthwise {
    cairn_indirect_matrix x;
    int64_t rows, k_size, channels;
    /* 1, or a power of two that divides a vector. A step's remainder by a block then says which of
     * each so many channels of x stands for them all. */
    int64_t group;
    const float *factors, *addend;
    float *to;
    int64_t factor_pitch, addend_pitch, to_pitch;
    const cairn_pixel *places; /* if not NULL, the offsets of the rows of `to` */
} cairn_depthwise;

/* A convolution with 3 by 3 taps. The staged image has `images` planes, each of which reaches just
 * the whole squares of outputs that cover `height` by `width`. */
typedef struct cairn_winograd {
    const float *staged;
    int64_t pitch, channels; /* the pitch is whole blocks */
    int64_t images, height, width;
    cairn_matrix weight; /* [9 * channels, columns] */
    bool taps_are_inner, is_packed;
    bool is_part_of_strip; /* of a packed weight, given as a plain matrix */
    int64_t columns;
    const float *bias; /* NULL, or whole blocks */
    float *to;         /* a row of whole blocks for each output pixel */
    int64_t to_pitch;
} cairn_winograd;

typedef struct cairn_convolution_kernels {
    /* Each moves the pixels between a tensor and a staged image, whose pixels are `pitch` apart. */
    void (*gather)(float *staged, int64_t pitch, cairn_channels tensor, cairn_pixel_list list);
    void (*scatter)(float *staged, int64_t pitch, cairn_channels tensor, cairn_pixel_list list);
    void (*depthwise)(const cairn_depthwise *work);
    size_t (*winograd_scratch_size)(int64_t squares, int64_t channels);
    /* False if some output is not finite. */
    bool (*winograd)(const cairn_winograd *work, float *scratch);
} cairn_convolution_kernels;

#endif
