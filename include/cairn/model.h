/* Model files: a traced model and its weights, as torch_cairn.export writes them.
 *
 * A file holds no code, and is checked before anything runs. One that is cut, damaged or
 * inconsistent gives CAIRN_INVALID_DATA, and a newer one CAIRN_UNSUPPORTED. Under a RAM budget the
 * weights stay in the file, as cairn_buffer_from_file describes, and damage to them is found when
 * they are read. */
#ifndef CAIRN_MODEL_H
#define CAIRN_MODEL_H

#include "cairn/random.h"

CAIRN_BEGIN_DECLS

/* Any number of threads may use one at once. */
typedef struct cairn_model cairn_model;

/* The weights go to the stream's device. It waits for the stream. */
CAIRN_API cairn_status cairn_model_open(cairn_stream *stream, const char *path, cairn_model **out);

/* Waits for its queued calls. Its sessions must have been destroyed. Accepts NULL. */
CAIRN_API void cairn_model_close(cairn_model *model);

typedef struct cairn_named_tensor {
    const char *name;
    cairn_tensor tensor;
} cairn_named_tensor;

/* An entry point for one set of input shapes, so several may have one name. Its tensors are
 * row-major, and have no buffers. It lasts as long as its model. */
typedef struct cairn_entry {
    const char *name;
    int input_count, output_count;
    const cairn_named_tensor *inputs, *outputs;
} cairn_entry;

/* Counts from 0, and gives NULL past the last. */
CAIRN_API const cairn_entry *cairn_model_entry(const cairn_model *model, int index);

/* The entry point with this name whose inputs have these names, dtypes and shapes, in any order.
 * A NULL name stands for the first entry point's. */
CAIRN_API cairn_status cairn_model_find(const cairn_model *model, const char *name,
                                        const cairn_named_tensor *inputs, int count,
                                        const cairn_entry **out);

/* What lasts between a model's calls, such as a KV cache, and a generator. Each starts as it was
 * exported. A session's calls must be ordered, as they are on one stream; sessions are independent.
 */
typedef struct cairn_session cairn_session;

CAIRN_API cairn_status cairn_session_create(cairn_model *model, cairn_stream *stream,
                                            cairn_session **out);

/* Allowed while its calls are queued. Accepts NULL. */
CAIRN_API void cairn_session_destroy(cairn_session *session);

/* The session owns it. */
CAIRN_API cairn_generator *cairn_session_generator(cairn_session *session);

/* Queues one call, like any op. `inputs` has each of the entry point's, by name. `outputs` has some
 * or all of its outputs, which the caller allocates. Tensors that are not row-major device memory
 * are copied. An entry point's first call compiles it. */
CAIRN_API cairn_status cairn_session_call(cairn_session *session, cairn_stream *stream,
                                          const cairn_entry *entry,
                                          const cairn_named_tensor *inputs, int input_count,
                                          const cairn_named_tensor *outputs, int output_count);

CAIRN_END_DECLS
#endif
