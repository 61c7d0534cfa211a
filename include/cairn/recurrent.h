/* The cells of recurrent layers: what is left of one time step after its products. The tensors are
 * floating matrices with a row for each sequence, and 16-bit ones are worked on in float32. */
#ifndef CAIRN_RECURRENT_H
#define CAIRN_RECURRENT_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* A row of gates has these parts in turn, each as wide as the hidden state. */
typedef enum cairn_cell_kind {
    CAIRN_CELL_TANH, /* one */
    CAIRN_CELL_RELU, /* one */
    CAIRN_CELL_GRU,  /* reset, update, candidate */
    CAIRN_CELL_LSTM  /* input, forget, candidate, output */
} cairn_cell_kind;

/* The forward and backward calls take the same description. Here and in those calls, a tensor that
 * the kind has no use for must be NULL. */
typedef struct cairn_cell {
    cairn_cell_kind kind;
    /* Before their activations: the products of the input and of the hidden state, and their
     * biases, added up. A GRU has the input's in `gates`, and the others in `hidden_gates`. */
    const cairn_tensor *gates, *hidden_gates;
    const cairn_tensor *state; /* before the step: an LSTM's cell state, or a GRU's hidden state */
} cairn_cell;

/* `next_state` is an LSTM's alone, since a GRU's is `hidden`. */
CAIRN_API cairn_status cairn_cell_forward(cairn_stream *stream, const cairn_tensor *hidden,
                                          const cairn_tensor *next_state, const cairn_cell *cell);

/* Gives the gradient of each tensor in `cell`. Both gated kinds take `grad_next_state`, which is
 * the later step's `grad_state`; a GRU adds it to `grad_hidden`. */
CAIRN_API cairn_status cairn_cell_backward(cairn_stream *stream, const cairn_tensor *grad_gates,
                                           const cairn_tensor *grad_hidden_gates,
                                           const cairn_tensor *grad_state,
                                           const cairn_tensor *grad_hidden,
                                           const cairn_tensor *grad_next_state,
                                           const cairn_cell *cell);

CAIRN_END_DECLS
#endif
