/* Buffers, and the caching allocator behind them. */
#ifndef CAIRN_MEMORY_H
#define CAIRN_MEMORY_H

#include <stddef.h>
#include <stdint.h>

#include "cairn/stream.h"

CAIRN_BEGIN_DECLS

typedef struct cairn_buffer cairn_buffer;

/* Device memory for work on `stream`. Its contents are unspecified. */
CAIRN_API cairn_status cairn_buffer_allocate(cairn_stream *stream, size_t size, cairn_buffer **out);

/* Host memory that queued ops may use. Once freed, it is not reused until they have run. */
CAIRN_API cairn_status cairn_buffer_allocate_pinned(size_t size, cairn_buffer **out);

/* Lends the caller's own memory. An op is done with that memory when its call returns. */
CAIRN_API cairn_status cairn_buffer_wrap(void *data, size_t size, cairn_buffer **out);

/* Never waits, and is allowed while ops that use the buffer are queued on its own stream or on one
 * given to cairn_buffer_record_stream. Accepts NULL. */
CAIRN_API void cairn_buffer_free(cairn_buffer *buffer);

/* Once the buffer is freed, its memory is not reused until the work then on `stream` has run. */
CAIRN_API cairn_status cairn_buffer_record_stream(cairn_buffer *buffer, cairn_stream *stream);

/* Fixed for the buffer's life. Touch device memory only as cairn/host.h describes. */
CAIRN_API void *cairn_buffer_address(const cairn_buffer *buffer);
CAIRN_API size_t cairn_buffer_size(const cairn_buffer *buffer);

typedef enum cairn_gauge_kind {
    CAIRN_ALLOCATED_BYTES = 0, /* in live buffers, each rounded up to 512 */
    CAIRN_ACTIVE_BYTES = 1,    /* those, and freed ones that wait for another stream */
    CAIRN_RESERVED_BYTES = 2,  /* taken from the system, with the cache and kernels' workspace */
    CAIRN_ALLOCATIONS = 3,
    CAIRN_SEGMENTS = 4,
    CAIRN_PINNED_BYTES = 5,       /* in live pinned buffers, which no other gauge counts */
    CAIRN_ALLOCATION_RETRIES = 6, /* allocations that had to empty the cache first */
    CAIRN_ALLOCATION_FAILURES = 7
} cairn_gauge_kind;

typedef struct cairn_gauge {
    int64_t current, peak, added, removed;
} cairn_gauge;

/* From here on, `device` may be CAIRN_ALL_DEVICES, which is also where pinned memory counts. An
 * unknown device or kind has figures and a limit of 0, and cannot be changed. */
CAIRN_API cairn_gauge cairn_memory_gauge(int device, cairn_gauge_kind kind);
CAIRN_API void cairn_memory_reset_peaks(int device);
CAIRN_API void cairn_memory_reset_totals(int device);

/* The machine's memory, or its control group's limit if that is less. */
CAIRN_API size_t cairn_memory_total(void);

/* Bounds CAIRN_RESERVED_BYTES from now on. Until it is set, the limit is cairn_memory_total(), and
 * under a RAM budget there is none to speak of. */
CAIRN_API void cairn_memory_set_limit(int device, size_t bytes);
CAIRN_API size_t cairn_memory_limit(int device);

/* The bytes that may still be reserved, under the limits and within the machine's memory. */
CAIRN_API size_t cairn_memory_room(int device);

/* Waits for queued work, and gives cached memory back to the system. */
CAIRN_API cairn_status cairn_memory_empty_cache(void);

CAIRN_END_DECLS
#endif
