/* Where a tensor's rows lie in its file, and reading many of them in a few long runs. */
#ifndef CAIRN_GGUF_ROWS_H
#define CAIRN_GGUF_ROWS_H

#include "cairn/private_gguf.h"
#include "memory/origins/origin.h"

/* Checks that every row and column that the tensor names lies in the file. */
cairn_status cairn_gguf_check_tensor(const cairn_gguf_tensor *tensor, const cairn_origin *file);

/* The source of a row of the stack. */
const cairn_gguf_source *cairn_gguf_source_of(const cairn_gguf_tensor *tensor, int64_t row);

typedef struct cairn_gguf_batch {
    const uint8_t **rows;
    char *bounce, *allocated; /* the rows lie in one of these */
} cairn_gguf_batch;

/* Reads at least one row of the stack. Release the batch after a failure too. */
cairn_status cairn_gguf_read_rows(const cairn_gguf_tensor *tensor, cairn_origin *file,
                                  int64_t first, int64_t count, cairn_gguf_batch *out);
void cairn_gguf_release_batch(cairn_gguf_batch *batch);

#endif
