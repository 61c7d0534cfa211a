/* Conversions to and from scaled integers, for torch_npu's quantised ops. Like private.h, this
 * header is not installed.
 *
 * Arithmetic is in float32, or in float64 for such an input. An integer result is rounded to even
 * and clamped to `bits` bits, from 2 to 8, and a NaN gives 0. */
#ifndef CAIRN_PRIVATE_INT8_H
#define CAIRN_PRIVATE_INT8_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* The tensors broadcast to the output, and all but `input` may be NULL. */
typedef struct cairn_rescaling {
    const cairn_tensor *input;
    const cairn_tensor *bias; /* in the input's dtype, so that integers add exactly */
    const cairn_tensor *scale, *row_scale, *shift;
    bool divides; /* by `scale` */
    int bits;
} cairn_rescaling;

/* out = (input + bias) * scale * row_scale + shift. `out` is floating, int8 or uint8. */
CAIRN_API cairn_status cairn_rescale(cairn_stream *stream, const cairn_tensor *out,
                                     const cairn_rescaling *rescaling);

/* Quantises each row of input * smoothing to int8, with the scale that takes its largest magnitude
 * to the largest integer. `scales` is float32, and has the input's shape with a last axis of 1.
 * `smoothing` broadcasts to the input, and may be NULL. */
CAIRN_API cairn_status cairn_quantize_rows(cairn_stream *stream, const cairn_tensor *out,
                                           const cairn_tensor *scales, const cairn_tensor *input,
                                           const cairn_tensor *smoothing, int bits);

CAIRN_END_DECLS
#endif
