/* What only the PyTorch adapter needs, which is always built with its own copy of the library.
 * This header is not installed, and anything in it may change. */
#ifndef CAIRN_PRIVATE_H
#define CAIRN_PRIVATE_H

#include "cairn/attention.h"
#include "cairn/graph.h"
#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* Errors name the ops that this thread launches from now on `label`, in place of Cairn's own
 * names; NULL ends that. The text must outlive those ops. Returns the previous label. */
CAIRN_API const char *cairn_set_op_label(const char *label);

/* While this is on, this thread's ops belong to a model whose weights may be packed, and which may
 * round otherwise to be faster. Returns the previous setting. */
CAIRN_API bool cairn_set_optimizing(bool is_on);
CAIRN_API bool cairn_is_optimizing(void);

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

/* The signature of one call to a traced function: all that its plan depends on, starting with the
 * deterministic level. Calls with equal signatures can share a plan, whatever their buffers are.
 * One thread builds it, an argument at a time. It neither holds nor reads the buffers. */
typedef struct cairn_signature cairn_signature;

/* Unlike a cairn_tensor, it may have any element type and any rank. */
typedef struct cairn_signature_tensor {
    cairn_buffer *buffer;
    int64_t byte_offset;
    int64_t type; /* the caller's code for the element type, which is only compared */
    int rank;
    const int64_t *shape, *strides;
} cairn_signature_tensor;

/* `arguments` is how many to expect; more may be added. A tensor's offset counts from the first
 * tensor on its buffer. Of that first one's offset only the alignment matters, unless the function
 * reads offsets, which `exact_offsets` says. */
CAIRN_API cairn_status cairn_signature_create(int arguments, bool exact_offsets,
                                              cairn_signature **out);
CAIRN_API void cairn_signature_destroy(cairn_signature *signature);

/* Gives the buffer's number. Distinct buffers are numbered from 0, in order of first use. */
CAIRN_API cairn_status cairn_signature_add_tensor(cairn_signature *signature,
                                                  const cairn_signature_tensor *tensor,
                                                  int *number);

/* Anything else that the plan depends on, such as a scalar argument. */
CAIRN_API cairn_status cairn_signature_add_words(cairn_signature *signature, const int64_t *words,
                                                 int count);

/* By number, as cairn_graph_end_trace takes them. Valid until the next tensor is added. */
CAIRN_API cairn_buffer *const *cairn_signature_buffers(const cairn_signature *signature,
                                                       int *count);

/* Fills in a binding for each of the call's buffers, for cairn_graph_call. `traced` starts with the
 * traced call's buffers, and may go on with those of its results. */
CAIRN_API cairn_status cairn_signature_bind(const cairn_signature *call,
                                            const cairn_signature *traced, cairn_binding *bindings);

/* A thread-safe LRU cache from signatures to plans, which are the caller's own objects. An entry
 * that a caller holds stays valid until its release, even after eviction or the cache's end. */
typedef struct cairn_plan_cache cairn_plan_cache;
typedef struct cairn_plan_entry cairn_plan_entry;

/* Enough for the shapes that a server meets again and again. A miss costs one trace. */
enum { CAIRN_PLAN_CACHE_SIZE = 32 };

/* `free_plan` runs with no lock held, inside the call that drops a plan's last reference. */
CAIRN_API cairn_status cairn_plan_cache_create(void (*free_plan)(void *plan),
                                               cairn_plan_cache **out);
CAIRN_API void cairn_plan_cache_destroy(cairn_plan_cache *cache);

/* Gives an entry for the caller to release, or NULL if there is none. */
CAIRN_API cairn_plan_entry *cairn_plan_cache_find(cairn_plan_cache *cache,
                                                  const cairn_signature *signature);

/* Takes `plan` over, even on failure, and gives its entry for the caller to release. It replaces
 * any plan for the same signature. A NULL plan can record that a call cannot be traced. */
CAIRN_API cairn_status cairn_plan_cache_add(cairn_plan_cache *cache,
                                            const cairn_signature *signature, void *plan,
                                            cairn_plan_entry **out);

CAIRN_API void *cairn_plan_entry_plan(const cairn_plan_entry *entry);
CAIRN_API void cairn_plan_entry_release(cairn_plan_entry *entry);

/* Never 0, and never another buffer's. It changes when a write to the buffer is submitted, so a
 * copy that was derived under the same stamp is still right. */
CAIRN_API uint64_t cairn_buffer_stamp(cairn_buffer *buffer);

CAIRN_END_DECLS
#endif
