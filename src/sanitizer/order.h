/* The order that a card would give work: each stream's own, and what waits add to it. The order of
 * Cairn's rings, and a new stream's wait for the device, are no part of it.
 *
 * A strand's epoch moves on whenever something takes a copy of its clock. So a use comes before a
 * point if the point's clock has reached the use's epoch. The host has one clock for all its
 * threads, since the program's own locks cannot be seen, and all later work follows that. */
#ifndef CAIRN_SANITIZER_ORDER_H
#define CAIRN_SANITIZER_ORDER_H

#include <stdatomic.h>

#include "base/status.h"
#include "cairn/private_sanitizer.h"

/* Zero is its initial state. It is never freed. */
struct cairn_strand {
    cairn_vector_clock clock;
    int number; /* its place in every clock, from 1; 0 until its first use */
    int device;
    const cairn_stream *stream; /* NULL for a process group's */
    _Atomic int64_t id;         /* of the stream, or CAIRN_NO_ID */
    /* 0, or the latest capture of a strand that stands for a stream's recorded work. Such work
     * can race only with the same capture's. */
    _Atomic uint64_t capture;
    bool is_spare;
    cairn_strand *next;
};

enum { CAIRN_NO_ID = -1 };

extern atomic_bool cairn_sanitizing __attribute__((visibility("hidden")));

/* All that the sanitizer costs while it is off. Test it before any call into this folder. */
static inline bool cairn_is_sanitizing(void) {
    return __builtin_expect(atomic_load_explicit(&cairn_sanitizing, memory_order_relaxed), 0);
}

/* These take the lock, and do nothing for a strand that is NULL. */
void cairn_order_record(cairn_vector_clock *point, cairn_strand *strand);
void cairn_order_wait(cairn_strand *strand, const cairn_vector_clock *point);
void cairn_order_merge(cairn_vector_clock *point, const cairn_vector_clock *other);
void cairn_order_host_after(const cairn_vector_clock *point);
void cairn_order_host_after_strand(cairn_strand *strand);
void cairn_order_host_after_device(int device);

/* One lock guards all of the sanitizer's state. No other is taken under it. */
void cairn_sanitizer_lock(void);
void cairn_sanitizer_unlock(void);

/* Turns the sanitizer off, and says why, since incomplete clocks would give false reports. */
void cairn_sanitizer_out_of_memory(void);

/* The rest need the lock. */

/* Readies the strand for work that the host submits now. False if there is no memory. */
bool cairn_strand_enter(cairn_strand *strand);

static inline uint64_t cairn_epoch_in(const cairn_vector_clock *clock, const cairn_strand *strand) {
    return strand->number < clock->count ? clock->epochs[strand->number] : 0;
}

const cairn_vector_clock *cairn_host_clock(void);

#endif
