/* Waiting for a condition on atomic variables: spin for a bounded time, then sleep. */
#ifndef CAIRN_BASE_SIGNAL_H
#define CAIRN_BASE_SIGNAL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Zero is its initial state. */
typedef struct cairn_signal {
    atomic_uint word; /* odd while a thread may be asleep */
} cairn_signal;

/* Spins, and never sleeps. False if the time ran out. */
bool cairn_spin_until(bool (*ready)(void *), void *context, int64_t spin_ns);

/* Returns once `ready` does. Whoever makes it true must do so with a sequentially consistent store
 * and then notify. */
void cairn_signal_await(cairn_signal *signal, bool (*ready)(void *), void *context,
                        int64_t spin_ns);

/* The same, or false once the deadline has passed. */
bool cairn_signal_await_until(cairn_signal *signal, bool (*ready)(void *), void *context,
                              int64_t spin_ns, int64_t deadline);

/* One load when nobody sleeps. */
void cairn_signal_notify(cairn_signal *signal);

#endif
