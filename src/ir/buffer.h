/* A buffer is an identity, apart from the block of memory behind it. When the user frees it, the
 * block goes back to its stream at once; the identity lasts while queued ops still name it. */
#ifndef CAIRN_IR_BUFFER_H
#define CAIRN_IR_BUFFER_H

#include <stdatomic.h>

#include "base/status.h"
#include "cairn/host.h"
#include "cairn/private.h"

typedef enum cairn_home {
    CAIRN_HOME_DEVICE,
    CAIRN_HOME_PINNED,
    CAIRN_HOME_CALLER,
    CAIRN_HOME_ARENA /* only the placeholder for a trace's temporary */
} cairn_home;

struct cairn_buffer {
    char *data;
    size_t size;
    cairn_home home;
    atomic_int holds;          /* one for the user, and one for each queued use */
    struct cairn_block *block; /* the allocator's; NULL once it has gone back */
    int slot;                  /* that it stands for, if it is a placeholder */
    int keeps;                 /* the allocator's: graphs that need the block */
    bool is_freed;             /* the allocator's */
    struct cairn_paged *paged; /* the pager's; NULL while that is off */
    atomic_int opened;         /* the pager's: hosts that are touching it */
    bool is_packed;            /* a weight that lies in strips, as cairn_gemm describes */
    _Atomic uint64_t made_in;  /* the capture that made it, or 0 */
    _Atomic(struct cairn_weight *) weight; /* NULL unless it may be packed; see cpu/weights.h */
    _Atomic(struct cairn_poison *) poison; /* NULL while every byte is valid */
    _Atomic uint64_t version;              /* changes with each write, in the order that ops run */
    _Atomic uint64_t stamp;                /* 0 from a write's submission until one is asked for */
};

/* With the user's hold, and no memory yet. */
cairn_status cairn_buffer_create(cairn_home home, size_t size, cairn_buffer **out);

static inline void cairn_buffer_hold(cairn_buffer *buffer) {
    atomic_fetch_add_explicit(&buffer->holds, 1, memory_order_relaxed);
}

/* Call it when a write is submitted, on the caller's thread: see cairn_buffer_stamp. */
static inline void cairn_buffer_clear_stamp(cairn_buffer *buffer) {
    atomic_store_explicit(&buffer->stamp, 0, memory_order_relaxed);
}

/* The same, for each operand that is written. */
void cairn_clear_stamps(const cairn_operand *operands, int count);

void cairn_buffer_drop(cairn_buffer *buffer);

#endif
