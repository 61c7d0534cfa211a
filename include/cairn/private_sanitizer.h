/* What the PyTorch adapter tells the stream sanitizer, which docs/sanitizer.md describes. This
 * header is not installed, and anything in it may change. All of it is safe from any thread. */
#ifndef CAIRN_PRIVATE_SANITIZER_H
#define CAIRN_PRIVATE_SANITIZER_H

#include "cairn/host.h"

CAIRN_BEGIN_DECLS

/* Work that runs in one order on a card: a stream's, or a process group's. */
typedef struct cairn_strand cairn_strand;

/* For each strand, how much of its work comes before some point. Zero is its initial state. */
typedef struct cairn_vector_clock {
    uint64_t *epochs;
    int count;
} cairn_vector_clock;

CAIRN_API void cairn_vector_clock_clear(cairn_vector_clock *clock);

CAIRN_API bool cairn_sanitizer_is_on(void);

/* Uses from before it was turned on count as finished. */
CAIRN_API void cairn_sanitizer_switch(bool on);

/* Writes where in the program this thread is, as lines that each end in a newline. */
typedef void (*cairn_locator)(char *text, size_t size);
CAIRN_API void cairn_sanitizer_set_locator(cairn_locator locate);

/* Reports call the stream by this number, in place of its address. */
CAIRN_API void cairn_stream_set_id(cairn_stream *stream, int64_t id);

/* What this thread's calls stand for on a card. The caller puts back what it changes. */
typedef struct cairn_sanitizer_scope {
    const char *name; /* of the op that they are part of, or NULL */
    bool is_async;    /* a card would not wait, so their waits order nothing */
    bool is_checked;  /* the caller has checked their uses of memory */
    /* Events that they record come after this too. It may be NULL. */
    const cairn_vector_clock *after;
} cairn_sanitizer_scope;

CAIRN_API cairn_sanitizer_scope *cairn_sanitizer_thread_scope(void);

/* The calls below do nothing while the sanitizer is off. */

/* Checks and records an op that runs on the stream without being submitted to it. Under
 * capture, where no such op may run, it does nothing. */
CAIRN_API cairn_status cairn_sanitizer_check(cairn_stream *stream, const cairn_operand *operands,
                                             int count);

/* A strand for a process group, or NULL if there is no memory, which the calls below accept. The
 * host must have waited for its work before it is destroyed. */
CAIRN_API cairn_strand *cairn_strand_create(void);
CAIRN_API void cairn_strand_destroy(cairn_strand *strand);

/* Checks and records a collective that follows the stream's work so far, and gives its end. */
CAIRN_API cairn_status cairn_sanitizer_check_collective(cairn_strand *strand, cairn_stream *stream,
                                                        const cairn_operand *operands, int count,
                                                        cairn_vector_clock *end);

/* The stream's later work follows `point`. With no stream, all later work does. */
CAIRN_API void cairn_sanitizer_wait(cairn_stream *stream, const cairn_vector_clock *point);

CAIRN_END_DECLS
#endif
