/* Running the caller's own routine once for each point of a grid, on the thread pool. */
#ifndef CAIRN_DISPATCH_H
#define CAIRN_DISPATCH_H

#include "cairn/host.h"

CAIRN_BEGIN_DECLS

/* From an operand's lowest byte to its highest. An empty operand has no bytes. */
typedef struct cairn_byte_range {
    char *data;
    size_t size;
} cairn_byte_range;

/* One run of a routine. It lasts only until the routine returns. */
typedef struct cairn_instance {
    int32_t index[3], grid[3];
    const cairn_operand *operands;
    const cairn_byte_range *ranges; /* one for each operand */
    const uint64_t *scalars;
    void *scratch; /* this instance's alone, aligned to 64 bytes, and not cleared */
    void *context;
    int operand_count, scalar_count;
    bool operands_overlap; /* the range of one that is written meets another's */
} cairn_instance;

typedef struct cairn_dispatch_routine {
    const char *name;
    /* Returns NULL, or a message that says why it failed, which may lie in the scratch memory. */
    const char *(*function)(const cairn_instance *instance);
    void *context;
    size_t scratch_size;
    double nanoseconds; /* roughly, for one instance; it decides how many threads share the grid */
    /* One thread runs the instances, with index[0] counting fastest, and no other such grid runs
     * meanwhile on any stream. */
    bool in_order;
} cairn_dispatch_routine;

/* Queues the grid as one op; an empty grid does nothing. The routine's name and context must last
 * until the stream has passed it, and under capture the context as long as the graph. All else is
 * copied. A replay may move the operands, but keeps their strides.
 *
 * The routine may read any byte in the range of an operand that it reads, gaps between elements
 * included, and write any in that of a CAIRN_READ_WRITE one. CAIRN_WRITE alone promises that the
 * grid overwrites every element, and leaves the gaps alone. Calls that launch or wait are refused
 * inside the routine. The grid is skipped if it could read invalid data.
 *
 * If instances fail, the op gives CAIRN_HOST_CALL_FAILED with the message of the lowest one, and
 * all that the routine may write is invalid. Higher instances may or may not have run. */
CAIRN_API cairn_status cairn_dispatch(cairn_stream *stream, const cairn_dispatch_routine *routine,
                                      const int32_t grid[3], const cairn_operand *operands,
                                      int operand_count, const uint64_t *scalars, int scalar_count);

CAIRN_END_DECLS
#endif
