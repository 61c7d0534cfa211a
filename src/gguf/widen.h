/* A row of any of GGML's types as floats. */
#ifndef CAIRN_GGUF_WIDEN_H
#define CAIRN_GGUF_WIDEN_H

#include "gguf/blocks.h"

typedef struct cairn_gguf_widening {
    cairn_dtype dtype; /* a float one */
    int64_t columns;
    const int64_t *column_order; /* or NULL */
} cairn_gguf_widening;

/* `scratch` has room for two rows of float32, and `to` may have any alignment. Says whether every
 * value was finite before it was rounded. */
bool cairn_gguf_widen(const cairn_gguf_widening *widening, cairn_gguf_type type, const uint8_t *row,
                      float *scratch, char *to);

#endif
