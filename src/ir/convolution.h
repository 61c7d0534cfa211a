/* What the shapes of a convolution, or of its weight gradient, imply. */
#ifndef CAIRN_IR_CONVOLUTION_H
#define CAIRN_IR_CONVOLUTION_H

#include "ir/op.h"

enum {
    /* Offsets within one task's inputs then fit 32 bits. */
    CAIRN_MAX_CONVOLUTION_K = 1 << 24,
    /* Winograd's F(4x4, 3x3) makes a square of so many outputs a side at once. */
    CAIRN_WINOGRAD_SIDE = 4
};

typedef struct cairn_convolution_sizes {
    int64_t groups, inputs, outputs; /* the channels of one group */
    int64_t taps;
} cairn_convolution_sizes;

cairn_convolution_sizes cairn_convolution_sizes_of(const cairn_op *op);

bool cairn_suits_winograd(const cairn_op *op);

/* Sizes a box of at most `pixels` pixels, at least one, that divides the first four axes of `shape`
 * evenly. Only its outermost axis that is longer than 1 may be part of the shape's. */
void cairn_fit_box(const int64_t *shape, int64_t pixels, int64_t box[CAIRN_CHANNEL_AXIS]);

#endif
