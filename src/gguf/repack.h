/* Rows of GGML's blocks as a panel of Cairn's stored layout. */
#ifndef CAIRN_GGUF_REPACK_H
#define CAIRN_GGUF_REPACK_H

#include "gguf/blocks.h"

typedef struct cairn_gguf_packing {
    cairn_gguf_type type; /* a packable one */
    int group;
    int64_t columns;
    const int64_t *column_order; /* or NULL */
} cairn_gguf_packing;

/* Writes every byte of a panel, from 1 to 16 rows. Gives the index of a row whose scale or offset
 * is not finite, or -1. */
int cairn_gguf_repack(const cairn_gguf_packing *packing, const uint8_t *const *rows, int count,
                      char *panel);

#endif
