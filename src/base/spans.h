/* A span is a timed event, such as an op or a transfer, that is written to each open profile.
 * With none open, a span costs one load. */
#ifndef CAIRN_BASE_SPANS_H
#define CAIRN_BASE_SPANS_H

#include "base/os.h"

typedef enum cairn_track {
    CAIRN_TRACK_CALLER,
    CAIRN_TRACK_QUEUE,
    CAIRN_TRACK_WORKER,
    CAIRN_TRACK_MOVES
} cairn_track;

extern atomic_bool cairn_is_profiling;

/* The queue whose task this thread is running. The other kinds of track are each thread's own. */
extern _Thread_local int cairn_span_queue;

/* The time, or 0 if no profile is open. */
static inline int64_t cairn_span_begin(void) {
    bool is_on = atomic_load_explicit(&cairn_is_profiling, memory_order_relaxed);
    return __builtin_expect(is_on, 0) ? cairn_os_now_ns() : 0;
}

/* `bytes` is shown unless it is 0. A failure to write is kept for the end of the profile. */
void cairn_span_write(int64_t began, cairn_track kind, const char *name, uint64_t bytes)
    __attribute__((cold));

static inline void cairn_span_end(int64_t began, cairn_track track, const char *name) {
    if (began)
        cairn_span_write(began, track, name, 0);
}

/* Opens the profile that CAIRN_TRACE asks for, if any. */
cairn_status cairn_start_process_profile(void);

/* Any failure is printed, since this is for the end of the process. */
void cairn_stop_process_profile(void);

#endif
