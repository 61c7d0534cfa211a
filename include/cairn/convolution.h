/* Convolution in one, two or three dimensions, as PyTorch defines it.
 *
 * Inputs and outputs are [batch, channels, spatial axes...]. The weight is [output channels, input
 * channels / groups, taps...], or [input channels, output channels / groups, taps...] if the
 * convolution is transposed. A bias is [output channels]. All have one dtype: float32, bfloat16 or
 * float16. Sums are kept in float32. No output may overlap another tensor of the call.
 *
 * Any strides work, and the fastest have the channels innermost. Only the weight's can change a bit
 * of the result, and only below deterministic level 2. Small bfloat16 values are as in
 * cairn_matmul. */
#ifndef CAIRN_CONVOLUTION_H
#define CAIRN_CONVOLUTION_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* The forward and backward calls take the same description. */
typedef struct cairn_convolution {
    /* One for each spatial axis, and below 2^31. Padding is zeros, on both sides. */
    int64_t stride[3], padding[3], dilation[3];
    int64_t groups;
    /* The output may then be longer than the windows reach, by less than the stride or the
     * dilation. */
    bool transposed;
    /* Lets a float32 forward call with 3 by 3 taps use Winograd's method where that is faster. Its
     * error is about 1e-6 of the outputs nearby. It is not used from deterministic level 2 on. */
    bool allows_winograd;
} cairn_convolution;

/* `bias` may be NULL. A sum of more than 2^24 products gives CAIRN_UNSUPPORTED. */
CAIRN_API cairn_status cairn_convolution_forward(cairn_stream *stream, const cairn_tensor *out,
                                                 const cairn_tensor *input,
                                                 const cairn_tensor *weight,
                                                 const cairn_tensor *bias,
                                                 const cairn_convolution *convolution);

/* Any gradient that is not wanted may be NULL. */
CAIRN_API cairn_status cairn_convolution_backward(
    cairn_stream *stream, const cairn_tensor *grad_input, const cairn_tensor *grad_weight,
    const cairn_tensor *grad_bias, const cairn_tensor *grad_out, const cairn_tensor *input,
    const cairn_tensor *weight, const cairn_convolution *convolution);

CAIRN_END_DECLS
#endif
