/* Writing tensors to a file, through a little host memory. */
#ifndef CAIRN_MODEL_OUTPUT_H
#define CAIRN_MODEL_OUTPUT_H

#include "base/files.h"
#include "cairn/model.h"

typedef cairn_status (*cairn_byte_sink)(void *context, cairn_bytes bytes);

/* Gives a row-major tensor's bytes to `sink`, a slice at a time. It waits for the stream. */
cairn_status cairn_pour_tensor(cairn_stream *stream, const cairn_tensor *tensor,
                               cairn_byte_sink sink, void *context);

/* Copies the list with the widest dtypes first, so that each tensor is aligned in a file. */
void cairn_sort_for_alignment(const cairn_named_tensor *tensors, int count,
                              cairn_named_tensor *out);

/* A new file, which takes the place of `path` only once it is whole. */
typedef struct cairn_draft {
    const char *path;
    char name[PATH_MAX];
    int file;
} cairn_draft;

cairn_status cairn_draft_begin(cairn_draft *draft, const char *path);

/* A cairn_byte_sink for a draft. */
cairn_status cairn_draft_write(void *draft, cairn_bytes bytes);

cairn_status cairn_draft_seek(cairn_draft *draft, int64_t offset);

/* Puts it in place if `status` is CAIRN_OK, and otherwise removes it and passes that on. */
cairn_status cairn_draft_end(cairn_draft *draft, cairn_status status);

#endif
