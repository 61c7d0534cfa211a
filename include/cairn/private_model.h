/* What the PyTorch adapter and the `cairn` command need for model files. This header is not
 * installed, and anything in it may change. */
#ifndef CAIRN_PRIVATE_MODEL_H
#define CAIRN_PRIVATE_MODEL_H

#include "cairn/graph.h"
#include "cairn/model.h"

CAIRN_BEGIN_DECLS

/* A traced graph whose parameters are the buffers of the entry point's inputs and then those of its
 * outputs. Each tensor is row-major and fills its buffer, and the graph writes no input. */
typedef struct cairn_traced_entry {
    cairn_entry entry;
    cairn_graph *graph;
    const char *note; /* NULL, or up to 1 MiB of text that the file keeps for its caller */
} cairn_traced_entry;

/* Writes a model file, which replaces `path` once it is whole. It waits for the stream.
 *
 * Every other buffer that the graphs use is saved whole, once, with the bytes that it has now. One
 * that any of them writes is state. `names` may give such a buffer a name, dtype and shape in the
 * file, if the tensor is row-major and fills it; the rest are numbered. The graphs may draw from
 * one generator, whose state is saved. CAIRN_UNSUPPORTED, with the op's name, for a host call, a
 * dispatch or an op of a backward pass. */
CAIRN_API cairn_status cairn_model_save(cairn_stream *stream, const char *path,
                                        const cairn_traced_entry *entries, int entry_count,
                                        const cairn_named_tensor *names, int name_count);

typedef struct cairn_model_facts {
    int version, weight_count, state_count;
    int64_t weight_bytes, state_bytes; /* the second for each session */
    bool draws;                        /* random numbers */
} cairn_model_facts;

CAIRN_API cairn_model_facts cairn_model_describe(const cairn_model *model);
CAIRN_API int cairn_entry_op_count(const cairn_entry *entry);
CAIRN_API const char *cairn_entry_note(const cairn_entry *entry); /* empty if it has none */

/* Plain safetensors files, in Cairn's dtypes. The list is freed with its tensors' buffers. */
CAIRN_API cairn_status cairn_tensors_load(cairn_stream *stream, const char *path,
                                          cairn_named_tensor **out, int *out_count);
CAIRN_API void cairn_tensors_free(cairn_named_tensor *tensors, int count);

/* The tensors are row-major. It waits for the stream, and replaces the file only once all is
 * written. */
CAIRN_API cairn_status cairn_tensors_save(cairn_stream *stream, const char *path,
                                          const cairn_named_tensor *tensors, int count);

CAIRN_END_DECLS
#endif
