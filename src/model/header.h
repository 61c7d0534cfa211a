/* The header of a safetensors file. Without the JSON library, both calls fail and say so. */
#ifndef CAIRN_MODEL_HEADER_H
#define CAIRN_MODEL_HEADER_H

#include "base/files.h"
#include "cairn/model.h"
#include "ir/view.h"
#include "memory/origins/origin.h"

enum { CAIRN_MOST_HEADER_BYTES = 32 << 20 };

static inline int64_t cairn_dense_bytes(const cairn_tensor *view) {
    return cairn_view_count(view) * cairn_dtype_bytes(view->dtype);
}

/* Whether it is row-major, with no gaps. */
static inline bool cairn_is_dense(const cairn_tensor *view) {
    const cairn_tensor dense = cairn_view_dense(view->dtype, view->rank, view->shape);
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] > 1 && view->strides[axis] != dense.strides[axis])
            return cairn_view_count(view) == 0;
    return true;
}

typedef struct cairn_stored_tensor {
    cairn_named_tensor named; /* row-major, with no buffer */
    int64_t start;            /* in the file */
} cairn_stored_tensor;

/* Zero is its initial state. */
typedef struct cairn_header {
    cairn_bytes bytes;            /* all of the file before the tensors */
    cairn_stored_tensor *tensors; /* in the file's order */
    int count;
    int version; /* of a model file; otherwise 0 */
    struct json_t *json, *places;
} cairn_header;

/* The tensors tile the rest of the file. CAIRN_INVALID_ARGUMENT, with a message that does not name
 * the file, if they do not. It gives a model's version even then. Clear it after a failure too. */
cairn_status cairn_header_read(cairn_origin *file, cairn_header *out);

/* NULL if there is none. */
const cairn_stored_tensor *cairn_header_find(const cairn_header *header, const char *name);

void cairn_header_clear(cairn_header *header);

/* For tensors that follow in this order. `version` is 0 for a plain file. The caller frees it. */
cairn_status cairn_header_make(const cairn_named_tensor *tensors, int count, int version,
                               cairn_bytes *out);

#endif
