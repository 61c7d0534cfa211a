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

CAIRN_END_DECLS
#endif
