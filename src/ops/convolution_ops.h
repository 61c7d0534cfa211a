/* Turns the three products of a convolution into ops. Of its two images, the one that is padded and
 * that the windows slide over is "wide", and the one with a pixel for each window is "narrow". So a
 * transposed convolution goes from narrow to wide. */
#ifndef CAIRN_OPS_CONVOLUTION_OPS_H
#define CAIRN_OPS_CONVOLUTION_OPS_H

#include "ir/convolution.h"

/* The weight is an image too: [narrow channels, taps..., a group's wide channels]. */
typedef struct cairn_convolution_parts {
    cairn_tensor wide, narrow, weight;
    const cairn_tensor *bias; /* may be NULL */
    cairn_window windows[CAIRN_SPATIAL_AXES];
    bool allows_winograd;
} cairn_convolution_parts;

/* Each writes one of the three from the other two. None may be empty. */
cairn_status cairn_convolve_to_narrow(cairn_stream *stream, const cairn_convolution_parts *parts);
cairn_status cairn_convolve_to_wide(cairn_stream *stream, const cairn_convolution_parts *parts);
cairn_status cairn_convolve_to_weight(cairn_stream *stream, const cairn_convolution_parts *parts);

/* Writes the bias, or 0 if that is NULL, to each pixel of an image. */
cairn_status cairn_fill_with_bias(cairn_stream *stream, const cairn_tensor *image,
                                  const cairn_tensor *bias);

#endif
