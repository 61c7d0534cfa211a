/* Process-wide switches, facts and counts. */
#ifndef CAIRN_RUNTIME_H
#define CAIRN_RUNTIME_H

#include <stdbool.h>
#include <stdint.h>

#include "cairn/status.h"

CAIRN_BEGIN_DECLS

CAIRN_API const char *cairn_version(void);

/* 0: an op runs on the calling thread. 1: the caller prepares it and the queue's thread runs it.
 * 2: the queue's thread also prepares it. In any mode, a very short op may run in its call while
 * the queue is idle. A switch keeps the order of work in flight, and is refused during a capture.
 * ASCEND_LAUNCH_BLOCKING=1 holds the mode at 0. */
CAIRN_API cairn_status cairn_set_queue_mode(int mode);
CAIRN_API cairn_status cairn_get_queue_mode(int *mode);

/* At every level, results do not depend on threads, queue mode or addresses, so 0 and 1 compute
 * alike. At 2 they do not depend on strides either, which slows some layouts. At 3 a row of a
 * product, norm, softmax or attention also has the same bits whatever batch it is in. */
CAIRN_API cairn_status cairn_set_deterministic_level(int level);
CAIRN_API int cairn_get_deterministic_level(void);

/* While this thread waits for a stream, an event or the device, it calls `check` about 20 times a
 * second, or between ops if it is running them. If that returns true, the call gives
 * CAIRN_INTERRUPTED, and the queued work goes on. The call can be made again; only an op of several
 * launches may have done a part. `check` may call Cairn. NULL ends the checks. Returns the previous
 * function. */
typedef bool (*cairn_interrupt_check)(void);
CAIRN_API cairn_interrupt_check cairn_set_interrupt_check(cairn_interrupt_check check);

typedef enum cairn_counter {
    CAIRN_COUNT_LAUNCHES = 0,          /* native kernels that have run */
    CAIRN_COUNT_COMPILED_LAUNCHES = 1, /* those of them that were generated code */
    CAIRN_COUNT_HOST_CALLS = 2,
    CAIRN_COUNT_COMPILATIONS = 3
} cairn_counter;

/* A running count since the process began; 0 for an unknown counter. */
CAIRN_API uint64_t cairn_count(cairn_counter counter);

/* Calls `visit` with each fact that `cairn info` prints: CPU features, threads, settings and
 * optional libraries. The strings last for that one call. */
typedef void (*cairn_info_visitor)(const char *name, const char *value, void *context);
CAIRN_API cairn_status cairn_visit_info(cairn_info_visitor visit, void *context);

CAIRN_END_DECLS
#endif
