/* Running the caller's own code on device memory. */
#ifndef CAIRN_HOST_H
#define CAIRN_HOST_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* CAIRN_WRITE alone promises that every element is overwritten. */
typedef enum cairn_access { CAIRN_READ = 1, CAIRN_WRITE = 2, CAIRN_READ_WRITE = 3 } cairn_access;

typedef struct cairn_operand {
    cairn_tensor tensor;
    cairn_access access;
} cairn_operand;

/* Returns NULL, or a message that says why it failed. It may read buffers' addresses and sizes,
 * but calls that launch or wait are refused inside it. */
typedef const char *(*cairn_host_function)(const cairn_operand *operands, int count, void *context);

/* Queues `function` like any op. It is skipped if it would read invalid data. `name` and `context`
 * must last until the stream has passed it, and under capture `context` as long as the graph. A
 * replay may move the operands, so the function must take their addresses from its arguments. */
CAIRN_API cairn_status cairn_host_call(cairn_stream *stream, const char *name,
                                       const cairn_operand *operands, int count,
                                       cairn_host_function function, void *context);

/* Waits for the stream, checks that what will be read is valid, and brings the operands into RAM.
 * After success this thread may touch them until it calls cairn_host_end with the same ones, or
 * frees them. Device memory that is touched at any other time may fault. */
CAIRN_API cairn_status cairn_host_begin(cairn_stream *stream, const cairn_operand *operands,
                                        int count);

typedef enum cairn_host_outcome {
    CAIRN_HOST_ACCESSED = 0, /* plain reads and writes */
    CAIRN_HOST_COMPUTED = 1, /* an op, which counts as a host call */
    CAIRN_HOST_REFUSED = 2,  /* an op that failed before it wrote anything */
    CAIRN_HOST_FAILED = 3    /* an op that failed on the way: what it writes is invalid */
} cairn_host_outcome;

CAIRN_API cairn_status cairn_host_end(const char *name, const cairn_operand *operands, int count,
                                      cairn_host_outcome outcome);

CAIRN_END_DECLS
#endif
