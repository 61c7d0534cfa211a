/* Optimiser steps, each one pass over a parameter and its state, in place. They follow PyTorch's
 * formulas. All tensors are floating, and shaped like the parameter unless they hold one number. */
#ifndef CAIRN_OPTIM_H
#define CAIRN_OPTIM_H

#include "cairn/elementwise.h"

CAIRN_BEGIN_DECLS

/* What every optimiser takes. */
typedef struct cairn_step {
    const cairn_tensor *parameter, *grad;
    cairn_value learning_rate; /* a number, or a tensor that holds one */
    double weight_decay;
    bool maximize;
    const cairn_tensor *grad_scale; /* NULL, or one number by which `grad` is divided in place */
    const cairn_tensor *skip;       /* NULL, or one number: unless it is 0, nothing changes */
} cairn_step;

typedef struct cairn_sgd {
    const cairn_tensor *velocity; /* NULL for no momentum */
    double momentum, dampening;
    bool nesterov;
    bool first_step; /* the velocity is set, not updated */
} cairn_sgd;

typedef struct cairn_adam {
    const cairn_tensor *mean, *variance;
    const cairn_tensor *max_variance; /* NULL, or AMSGrad's state */
    cairn_value count;                /* this step's number, from 1: a number or a tensor */
    double beta1, beta2, epsilon;
    bool decoupled_decay; /* AdamW */
} cairn_adam;

CAIRN_API cairn_status cairn_sgd_step(cairn_stream *stream, const cairn_step *step,
                                      const cairn_sgd *sgd);
CAIRN_API cairn_status cairn_adam_step(cairn_stream *stream, const cairn_step *step,
                                       const cairn_adam *adam);

/* Loss scaling, as PyTorch's GradScaler does it. `found_inf`, `inverse_scale` and `scale` each hold
 * one float32, and `streak` one int32.
 *
 * Multiplies each gradient by the inverse scale, in place. If any held an infinity or a NaN,
 * `found_inf` becomes 1; otherwise it keeps its value. */
CAIRN_API cairn_status cairn_unscale(cairn_stream *stream, const cairn_tensor *grads, int count,
                                     const cairn_tensor *found_inf,
                                     const cairn_tensor *inverse_scale);

/* Unless `found_inf` is 0, multiplies the scale by `backoff`. Otherwise counts the step in
 * `streak`, and at `interval` steps multiplies the scale by `growth`, if that leaves it finite. In
 * both those cases the streak goes back to 0. */
CAIRN_API cairn_status cairn_update_scale(cairn_stream *stream, const cairn_tensor *scale,
                                          const cairn_tensor *streak, const cairn_tensor *found_inf,
                                          double growth, double backoff, int64_t interval);

CAIRN_END_DECLS
#endif
