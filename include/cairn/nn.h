/* Softmax, norms, gates and losses, on floating tensors. 16-bit inputs are worked on in float32. */
#ifndef CAIRN_NN_H
#define CAIRN_NN_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

typedef enum cairn_softmax_kind {
    CAIRN_SOFTMAX,
    CAIRN_LOG_SOFTMAX,
    CAIRN_SAFE_SOFTMAX /* gives 0, not NaN, for a row that is all -infinity */
} cairn_softmax_kind;

CAIRN_API cairn_status cairn_softmax(cairn_stream *stream, cairn_softmax_kind kind,
                                     const cairn_tensor *out, const cairn_tensor *input, int axis);
CAIRN_API cairn_status cairn_softmax_backward(cairn_stream *stream, cairn_softmax_kind kind,
                                              const cairn_tensor *grad_input,
                                              const cairn_tensor *grad_out, const cairn_tensor *out,
                                              int axis);

/* Layer norm or RMS norm. The forward and backward calls take the same description. */
typedef struct cairn_norm {
    const cairn_tensor *input;
    const cairn_tensor *weight, *bias; /* NULL, or shaped like the normalised axes */
    int axes;                          /* how many of the last axes are normalised */
    double epsilon;
    /* Forward writes these and backward reads them. They have the input's shape, with size 1 on
     * the normalised axes. With no `mean` the input is not centred, which is RMS norm. */
    const cairn_tensor *mean, *rstd;
} cairn_norm;

CAIRN_API cairn_status cairn_norm_forward(cairn_stream *stream, const cairn_tensor *out,
                                          const cairn_norm *norm);

/* The same pass first gives sum = input + residual, and normalises that. All have one shape. For
 * the backward call, the input is the sum. */
CAIRN_API cairn_status cairn_add_norm_forward(cairn_stream *stream, const cairn_tensor *out,
                                              const cairn_tensor *sum, const cairn_tensor *residual,
                                              const cairn_norm *norm);

/* Any gradient that is not wanted may be NULL. Only `grad_input` may overlap an input. */
CAIRN_API cairn_status cairn_norm_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                           const cairn_tensor *grad_weight,
                                           const cairn_tensor *grad_bias,
                                           const cairn_tensor *grad_out, const cairn_norm *norm);

/* out = (input - mean) / sqrt(variance + epsilon) * weight + bias. The last four have an element
 * for each index of the input's axis 1. `weight` and `bias` may be NULL. */
CAIRN_API cairn_status cairn_batch_norm_inference(cairn_stream *stream, const cairn_tensor *out,
                                                  const cairn_tensor *input,
                                                  const cairn_tensor *mean,
                                                  const cairn_tensor *variance,
                                                  const cairn_tensor *weight,
                                                  const cairn_tensor *bias, double epsilon);

/* Batch norm or group norm. Instance norm is group norm with a group for each channel. The forward
 * and backward calls take the same description. */
typedef struct cairn_channel_norm {
    const cairn_tensor *input;         /* [batch, channels, any other axes] */
    const cairn_tensor *weight, *bias; /* NULL or [channels] */
    /* Each sample has statistics for so many groups of channels. With 0, which is batch norm, each
     * channel has its own, over the whole batch. */
    int64_t groups;
    double epsilon;
    /* [batch, groups], or [channels]. Forward writes these and backward reads them. If batch norm
     * has neither, it takes the running statistics in their place, as constants. */
    const cairn_tensor *mean, *rstd;
    /* NULL, or [channels] for batch norm. Forward moves them by the share `momentum` of the way to
     * the batch's mean and unbiased variance. */
    const cairn_tensor *running_mean, *running_variance;
    double momentum;
} cairn_channel_norm;

/* Of the results, only `out` may overlap the input. */
CAIRN_API cairn_status cairn_channel_norm_forward(cairn_stream *stream, const cairn_tensor *out,
                                                  const cairn_channel_norm *norm);

/* Any gradient that is not wanted may be NULL. Only `grad_input` may overlap an input. */
CAIRN_API cairn_status cairn_channel_norm_backward(
    cairn_stream *stream, const cairn_tensor *grad_input, const cairn_tensor *grad_weight,
    const cairn_tensor *grad_bias, const cairn_tensor *grad_out, const cairn_channel_norm *norm);

/* out = silu(gate) * value, all of one shape. */
CAIRN_API cairn_status cairn_swiglu(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *gate, const cairn_tensor *value);
CAIRN_API cairn_status cairn_swiglu_backward(cairn_stream *stream, const cairn_tensor *grad_gate,
                                             const cairn_tensor *grad_value,
                                             const cairn_tensor *grad_out, const cairn_tensor *gate,
                                             const cairn_tensor *value);

enum {
    CAIRN_ROTARY_INTERLEAVED = 1, /* neighbours pair up; otherwise the last axis's two halves do */
    CAIRN_ROTARY_TRANSPOSED = 2   /* the transposed map, which gives the input's gradient */
};

/* out = input * cosine + turned * sine, where a pair (x, y) of the input turns to (-y, x). `cosine`
 * and `sine` broadcast to the input, but have all of its last axis. */
CAIRN_API cairn_status cairn_rotary(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *input, const cairn_tensor *cosine,
                                    const cairn_tensor *sine, unsigned flags);

typedef enum cairn_loss_reduction {
    CAIRN_LOSS_NONE, /* a loss for each target; otherwise the loss has rank 0 */
    CAIRN_LOSS_MEAN,
    CAIRN_LOSS_SUM
} cairn_loss_reduction;

/* The forward and backward calls take the same description. */
typedef struct cairn_cross_entropy {
    const cairn_tensor *input;  /* [rows, classes], and then any other axes, such as an image's */
    const cairn_tensor *target; /* int64, shaped like the input without its classes */
    const cairn_tensor *weight; /* NULL or [classes] */
    bool is_log_probability;    /* otherwise the input holds logits */
    int64_t ignore_index;       /* a target with this value counts for nothing */
    cairn_loss_reduction reduction;
    /* Rank 0. Forward writes the counted targets' total weight, and backward reads it. */
    const cairn_tensor *total_weight;
} cairn_cross_entropy;

CAIRN_API cairn_status cairn_cross_entropy_forward(cairn_stream *stream, const cairn_tensor *loss,
                                                   const cairn_cross_entropy *entropy);
CAIRN_API cairn_status cairn_cross_entropy_backward(cairn_stream *stream,
                                                    const cairn_tensor *grad_input,
                                                    const cairn_tensor *grad_loss,
                                                    const cairn_cross_entropy *entropy);

/* Each follows PyTorch's loss of the same name. BCE is binary cross entropy; without logits, an
 * input or target outside [0, 1] fails the forward op, with CAIRN_BAD_VALUE, when it runs. */
typedef enum cairn_loss_kind {
    CAIRN_MSE_LOSS,
    CAIRN_SMOOTH_L1_LOSS,
    CAIRN_HUBER_LOSS,
    CAIRN_BCE_LOSS,
    CAIRN_BCE_WITH_LOGITS_LOSS
} cairn_loss_kind;

/* The forward and backward calls take the same description. A mean divides by the number of
 * elements, whatever their weights. */
typedef struct cairn_pointwise_loss {
    cairn_loss_kind kind;
    const cairn_tensor *input, *target;  /* of one shape */
    const cairn_tensor *weight;          /* NULL, or it broadcasts to that shape */
    const cairn_tensor *positive_weight; /* the same, and only for BCE with logits */
    double delta; /* where smooth L1 and Huber turn from quadratic to linear; positive */
    cairn_loss_reduction reduction;
} cairn_pointwise_loss;

CAIRN_API cairn_status cairn_pointwise_loss_forward(cairn_stream *stream, const cairn_tensor *loss,
                                                    const cairn_pointwise_loss *given);
CAIRN_API cairn_status cairn_pointwise_loss_backward(cairn_stream *stream,
                                                     const cairn_tensor *grad_input,
                                                     const cairn_tensor *grad_loss,
                                                     const cairn_pointwise_loss *given);

CAIRN_END_DECLS
#endif
