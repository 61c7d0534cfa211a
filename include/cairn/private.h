/* What only the PyTorch adapter needs, which is always built with its own copy of the library.
 * This header is not installed, and anything in it may change. */
#ifndef CAIRN_PRIVATE_H
#define CAIRN_PRIVATE_H

#include "cairn/attention.h"
#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* Errors name the ops that this thread launches from now on `label`, in place of Cairn's own
 * names; NULL ends that. The text must outlive those ops. Returns the previous label. */
CAIRN_API const char *cairn_set_op_label(const char *label);

/* Why this thread's latest failure was CAIRN_BAD_STATE, where the adapter acts on that or words it
 * in PyTorch's terms. */
typedef enum cairn_reason {
    CAIRN_REASON_OTHER = 0,
    CAIRN_REASON_UNDER_CAPTURE, /* the call would have been allowed outside a capture */
    CAIRN_REASON_GRAPH_IS_CAPTURED,
    CAIRN_REASON_GRAPH_IS_EMPTY,
    CAIRN_REASON_NEW_SEED_UNDER_CAPTURE
} cairn_reason;

CAIRN_API cairn_reason cairn_last_reason(void);

/* True in the child of a process that had used the runtime. Such a child cannot use it. */
CAIRN_API bool cairn_is_forked_child(void);

/* Fails unless there is such a device. It does not start the runtime. */
CAIRN_API cairn_status cairn_check_device(int device);

/* The stream's next op waits for all work on the device, as a new stream's first op does. */
CAIRN_API cairn_status cairn_stream_wait_device(cairn_stream *stream);

/* Whether the event's latest record is in a capture that is still open. */
CAIRN_API bool cairn_event_is_captured(cairn_event *event);

/* The live device buffer that holds `address`, or NULL. It searches, so it is slow. */
CAIRN_API cairn_buffer *cairn_buffer_at(const void *address);

/* Whether `address` lies in memory that the pinned allocator owns. */
CAIRN_API bool cairn_is_pinned(const void *address);

/* For each key, the last position along `axis` that holds an equal one. `out` is int64, with the
 * keys' shape. They are compared as float64, and none may be NaN. */
CAIRN_API cairn_status cairn_last_occurrences(cairn_stream *stream, const cairn_tensor *out,
                                              const cairn_tensor *keys, int axis);

/* cairn_attention_forward that also fills `statistics`, float32 [batch, heads, queries, 2], with
 * each row's largest score and its sum of exp(score - largest). A query that may see no key has
 * -FLT_MAX and 1, which weigh nothing when blocks of keys are merged, and give no NaN there. */
CAIRN_API cairn_status cairn_attention_with_statistics(cairn_stream *stream,
                                                       cairn_generator *generator,
                                                       const cairn_attention *attention,
                                                       const cairn_tensor *statistics);

typedef enum cairn_seeded_kind {
    CAIRN_SEEDED_UNIFORM = 0, /* float32, in [0, 1) */
    CAIRN_SEEDED_NORMAL = 1,  /* float32 */
    CAIRN_SEEDED_BITS = 2     /* int64 */
} cairn_seeded_kind;

/* What a new generator with this seed would draw. `seed` is an int64 of rank 0, and is read when
 * the op runs, so the same numbers can be drawn again with nothing but the seed kept. */
CAIRN_API cairn_status cairn_draw_seeded(cairn_stream *stream, cairn_seeded_kind kind,
                                         const cairn_tensor *out, const cairn_tensor *seed);

/* Counts the integers of `input` in equal bins, one for each element of the vector `out`. The bins
 * span `low` to `high` inclusive, and elements outside them are left out. Equal bounds stand for
 * the input's own extremes; if those are equal too, the bins reach 1 beyond them on each side. */
CAIRN_API cairn_status cairn_histogram(cairn_stream *stream, const cairn_tensor *out,
                                       const cairn_tensor *input, int64_t low, int64_t high);

/* What INDUCTOR_ASCEND_CHECK_ACCURACY and INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL say now. A graph
 * that is compiled while the check is on compares each fused kernel with its ops run unfused, at
 * every replay, and prints any difference on standard output. */
typedef struct cairn_accuracy_check {
    bool is_on;
    double rtol, rtol_float16, rtol_bfloat16, atol;
    char folder[4096]; /* where a wrong kernel's inputs are saved; empty if nowhere */
} cairn_accuracy_check;

CAIRN_API cairn_status cairn_get_accuracy_check(cairn_accuracy_check *out);

CAIRN_END_DECLS
#endif
