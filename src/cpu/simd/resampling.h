/* The kernels of the resample op. Their lanes are always channels, so that a result's bits cannot
 * depend on strides. An operand that is not float32 with contiguous channels is staged: a box of it
 * is copied into that form, or out of it. */
#ifndef CAIRN_CPU_SIMD_RESAMPLING_H
#define CAIRN_CPU_SIMD_RESAMPLING_H

#include "ir/op.h"

/* The vectors of channels that a kernel takes through the taps together. */
enum { CAIRN_RESAMPLED_VECTORS = 4 };

typedef struct cairn_pixel_box {
    int64_t start[CAIRN_SPATIAL_AXES], size[CAIRN_SPATIAL_AXES];
} cairn_pixel_box;

/* Some channels of one sample. Channel c of the pixel (d, h, w) is element
 * origin + d strides[0] + h strides[1] + w strides[2] + c channel_stride of the data. */
typedef struct cairn_pixels {
    char *data;
    cairn_dtype dtype;
    int64_t origin, strides[CAIRN_SPATIAL_AXES], channel_stride;
} cairn_pixels;

/* The taps of one written position, along one axis. */
typedef struct cairn_taps {
    int32_t first, count;
    union {
        float divisor;        /* of a plain sum */
        const float *weights; /* of a weighted one */
    };
} cairn_taps;

typedef enum cairn_tap_combiner {
    CAIRN_TAPS_MAX,
    CAIRN_TAPS_MAX_AND_INDEX,
    CAIRN_TAPS_SUM,
    CAIRN_TAPS_WEIGHTED_SUM,
    CAIRN_TAPS_SUM_OF_PICKS, /* of the taps whose index names the written pixel */
    CAIRN_TAP_COMBINER_COUNT
} cairn_tap_combiner;

/* The operands have contiguous channels of float32, or of int32 for the indices. */
typedef struct cairn_resampled_box {
    cairn_pixels operands[CAIRN_RESAMPLE_OPERANDS];
    cairn_pixel_box written;
    int64_t channels;
    const cairn_taps *taps[CAIRN_SPATIAL_AXES]; /* from the box's start on */
    int64_t dilations[CAIRN_SPATIAL_AXES];
    int64_t input_height, input_width; /* by which indices count */
    float zero;                        /* where sums start: -0 keeps a lone tap's sign */
} cairn_resampled_box;

typedef struct cairn_resampling_kernels {
    /* `staged` holds the box's pixels in row-major order, each with its channels. */
    void (*stage)(float *staged, const cairn_pixels *from, const cairn_pixel_box *box,
                  int64_t channels);
    void (*unstage)(float *staged, const cairn_pixels *to, const cairn_pixel_box *box,
                    int64_t channels);
    void (*combine[CAIRN_TAP_COMBINER_COUNT])(const cairn_resampled_box *box);
} cairn_resampling_kernels;

#endif
