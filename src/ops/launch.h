/* How the operator library hands its ops to a stream. */
#ifndef CAIRN_OPS_LAUNCH_H
#define CAIRN_OPS_LAUNCH_H

#include "base/process.h"
#include "ir/validate.h"
#include "runtime/submit.h"

/* Validates an op whose operands are each sound, and submits it. An input that an output would
 * clobber is copied first. The op has at most CAIRN_MAX_KERNEL_OPERANDS operands. */
cairn_status cairn_launch(cairn_stream *stream, cairn_op *op, cairn_generator *generator);

/* cairn_check_view for each of a list. The optional form lets NULL pass. */
cairn_status cairn_check_views(const char *name, const cairn_tensor *const *views, size_t count,
                               bool optional);

#define CAIRN_CHECK_LIST(name, optional, ...)                                                      \
    CAIRN_TRY(cairn_check_views(                                                                   \
        name, (const cairn_tensor *const[]){__VA_ARGS__},                                          \
        sizeof((const cairn_tensor *const[]){__VA_ARGS__}) / sizeof(void *), optional))
#define CAIRN_CHECK_TENSORS(name, ...) CAIRN_CHECK_LIST(name, false, __VA_ARGS__)
#define CAIRN_CHECK_OPTIONAL(name, ...) CAIRN_CHECK_LIST(name, true, __VA_ARGS__)

cairn_status cairn_check_axis(const char *name, const cairn_tensor *view, int axis);

/* Both let NULL pass. */
cairn_status cairn_check_float(const char *name, const cairn_tensor *view);
cairn_status cairn_check_shaped(const char *name, const cairn_tensor *view, int rank,
                                const int64_t *shape);

/* Sound floating tensors of one shape. */
cairn_status cairn_check_alike(const char *name, const cairn_tensor *const *tensors, int count);

/* Tensors that last for one operator's call. Zero is its initial state. */
typedef struct cairn_scratch {
    int count;
    cairn_buffer *buffers[CAIRN_MAX_KERNEL_OPERANDS];
} cairn_scratch;

cairn_status cairn_scratch_tensor(cairn_scratch *scratch, cairn_stream *stream, cairn_dtype dtype,
                                  int rank, const int64_t *shape, cairn_tensor *out);

/* Frees the tensors, and passes `status` on. */
cairn_status cairn_scratch_end(cairn_scratch *scratch, cairn_status status);

static inline bool cairn_strides_may_matter(void) {
    return cairn_get_deterministic_level() < 2;
}

#endif
