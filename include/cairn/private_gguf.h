/* Tensors of GGUF files, for the PyTorch adapter. Like private.h, this header is not installed. */
#ifndef CAIRN_PRIVATE_GGUF_H
#define CAIRN_PRIVATE_GGUF_H

#include "cairn/quantized.h"

CAIRN_BEGIN_DECLS

/* One tensor of the file. */
typedef struct cairn_gguf_source {
    const char *name;
    int type;      /* by GGML's numbers */
    int64_t start; /* its first byte */
    int64_t rows;  /* over all axes but the last */
} cairn_gguf_source;

/* From the row `first` until the next run, rows come from `number`, `number + step` and so on,
 * where the sources' rows are numbered one source after another. */
typedef struct cairn_gguf_run {
    int64_t first, number, step;
} cairn_gguf_run;

/* One of a model's tensors: a stack of matrices whose rows are rows of its sources. */
typedef struct cairn_gguf_tensor {
    const char *path;
    const cairn_gguf_source *sources;
    int source_count;
    int64_t matrices, rows, columns;
    const cairn_gguf_run *runs; /* in order, over the rows of the whole stack */
    int64_t run_count;
    const int64_t *column_order; /* the sources' column for each, or NULL if none moves */
    bool must_be_finite;         /* a packed weight's scales always must */
} cairn_gguf_tensor;

CAIRN_API bool cairn_gguf_can_widen(int type);

/* The format that holds this type's values as they are. False if there is none. */
CAIRN_API bool cairn_gguf_packed_format(int type, cairn_weight_format *out);

/* These two overwrite a contiguous tensor, and keep no pointer that they are given. They wait for
 * the stream. With no RAM budget the file is read now, and under one when the bytes are needed, as
 * for cairn_buffer_from_file. Reading a NaN or an infinity gives CAIRN_INVALID_DATA. */

/* `out` is uint8. The sources have one type, whose format is used with this size of group. That is
 * the type's own, unless columns move: each group's must stay side by side in one block. */
CAIRN_API cairn_status cairn_gguf_load_packed(cairn_stream *stream, const cairn_tensor *out,
                                              const cairn_gguf_tensor *tensor, int group);

/* `out` has any float dtype. Values are worked out in float32, and then rounded to it. */
CAIRN_API cairn_status cairn_gguf_load_widened(cairn_stream *stream, const cairn_tensor *out,
                                               const cairn_gguf_tensor *tensor);

CAIRN_END_DECLS
#endif
