/* Scaled dot-product attention, which never holds the whole matrix of scores. */
#ifndef CAIRN_ATTENTION_H
#define CAIRN_ATTENTION_H

#include "cairn/random.h"

CAIRN_BEGIN_DECLS

/* The forward and backward calls take the same description. Query, key, value, out and their
 * gradients have one dtype: float32, bfloat16 or float16. A query that may see no key gives 0. */
typedef struct cairn_attention {
    const cairn_tensor *query; /* [batch, heads, queries, width] */
    const cairn_tensor *key;   /* [batch, groups, keys, width]; groups divides heads */
    const cairn_tensor *value; /* [batch, groups, keys, value width] */
    /* NULL, or broadcast to [batch, heads, queries, keys]. A floating mask is added to the scores;
     * a bool mask is true where the query may see the key. Keys that false or -infinity hides may
     * be skipped, so a NaN there need not reach the result. */
    const cairn_tensor *mask;
    double scale;
    double dropout;
    bool causal; /* query i sees the keys up to i + diagonal */
    int64_t diagonal;

    /* Forward writes these, and backward reads them. */
    const cairn_tensor *out;        /* [batch, heads, queries, value width] */
    const cairn_tensor *logsumexp;  /* float32 [batch, heads, queries]; NULL if no backward */
    const cairn_tensor *random_key; /* int64 [2]; NULL if no backward or no dropout */
} cairn_attention;

/* `generator` is needed only for dropout. */
CAIRN_API cairn_status cairn_attention_forward(cairn_stream *stream, cairn_generator *generator,
                                               const cairn_attention *attention);

CAIRN_API cairn_status cairn_attention_backward(
    cairn_stream *stream, const cairn_tensor *grad_query, const cairn_tensor *grad_key,
    const cairn_tensor *grad_value, const cairn_tensor *grad_out, const cairn_attention *attention);

CAIRN_END_DECLS
#endif
