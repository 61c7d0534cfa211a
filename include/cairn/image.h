/* Pooling, interpolation, padding and shuffles.
 *
 * An image is [batch, channels] and one to three spatial axes, with any strides. An array in a
 * description has an entry for each spatial axis, from its first element on. Pooling and
 * interpolation take float32, bfloat16 or float16, sum in float32, and give CAIRN_UNSUPPORTED for
 * an image of 2^31 pixels or more. A backward call takes its forward call's description. */
#ifndef CAIRN_IMAGE_H
#define CAIRN_IMAGE_H

#include "cairn/elementwise.h"

CAIRN_BEGIN_DECLS

typedef enum cairn_pooling_kind {
    CAIRN_MAX_POOLING, /* picks a window's last NaN, or else the first of its largest elements */
    CAIRN_AVERAGE_POOLING
} cairn_pooling_kind;

/* Tap t of output o lies at o * stride - padding + t * dilation. The output's shape says how many
 * windows there are, so the last may reach past the padding. */
typedef struct cairn_pooling {
    cairn_pooling_kind kind;
    /* Output o of m covers the inputs from floor(o n / m) to before ceil((o + 1) n / m), and the
     * four arrays are not read. */
    bool is_adaptive;
    int64_t taps[3], stride[3], padding[3], dilation[3]; /* an average's dilation must be 1 */
    bool counts_padding; /* an average takes the padding for zeros, and does not leave it out */
    int64_t divisor;     /* if not 0, an average divides by this, and not by a count */
    /* For a maximum: int64, shaped like the output. Each is the row-major number of the pixel that
     * was picked. Forward writes them unless this is NULL. Backward reads them, and ignores one
     * that lies outside its window. */
    const cairn_tensor *indices;
} cairn_pooling;

CAIRN_API cairn_status cairn_pooling_forward(cairn_stream *stream, const cairn_tensor *out,
                                             const cairn_tensor *input,
                                             const cairn_pooling *pooling);
CAIRN_API cairn_status cairn_pooling_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                              const cairn_tensor *grad_out,
                                              const cairn_pooling *pooling);

/* They pick and weigh pixels as PyTorch's modes of the same names do. */
typedef enum cairn_interpolation_mode {
    CAIRN_NEAREST,
    CAIRN_NEAREST_EXACT,
    CAIRN_LINEAR,
    CAIRN_CUBIC
} cairn_interpolation_mode;

typedef struct cairn_interpolation {
    cairn_interpolation_mode mode;
    bool align_corners; /* only for the linear and cubic modes, which then ignore the scales */
    double scales[3];   /* output pixels for each input pixel; 0 for the ratio of the sizes */
} cairn_interpolation;

/* Resizes an image to the output's size. A nearest mode that repeats each pixel a whole number of
 * times takes any dtype. */
CAIRN_API cairn_status cairn_interpolate(cairn_stream *stream, const cairn_tensor *out,
                                         const cairn_tensor *input,
                                         const cairn_interpolation *interpolation);
CAIRN_API cairn_status cairn_interpolate_backward(cairn_stream *stream,
                                                  const cairn_tensor *grad_input,
                                                  const cairn_tensor *grad_out,
                                                  const cairn_interpolation *interpolation);

typedef enum cairn_padding_mode {
    CAIRN_PAD_CONSTANT,
    CAIRN_PAD_REFLECT, /* mirrors about the edge, by less than the axis's size */
    CAIRN_PAD_REPLICATE,
    CAIRN_PAD_CIRCULAR /* wraps round what is left after cropping, at most once */
} cairn_padding_mode;

/* Takes any rank and dtype. `before` has a count for each axis, and the output's shape gives the
 * counts after. A negative count crops. `value` is a number, and serves the constant mode. Neither
 * call's output may overlap its input. */
CAIRN_API cairn_status cairn_pad(cairn_stream *stream, const cairn_tensor *out,
                                 const cairn_tensor *input, cairn_padding_mode mode,
                                 const int64_t *before, cairn_value value);
CAIRN_API cairn_status cairn_pad_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                          const cairn_tensor *grad_out, cairn_padding_mode mode,
                                          const int64_t *before);

/* Moves [..., C r r, H, W] to [..., C, H r, W r], or back if `is_inverse`. Takes any dtype. */
CAIRN_API cairn_status cairn_pixel_shuffle(cairn_stream *stream, const cairn_tensor *out,
                                           const cairn_tensor *input, int64_t factor,
                                           bool is_inverse);

/* Takes axis 1 as [groups, rest], and transposes that. Takes any dtype. */
CAIRN_API cairn_status cairn_channel_shuffle(cairn_stream *stream, const cairn_tensor *out,
                                             const cairn_tensor *input, int64_t groups);

CAIRN_END_DECLS
#endif
