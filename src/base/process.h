/* State of the whole process that every layer may ask about. */
#ifndef CAIRN_BASE_PROCESS_H
#define CAIRN_BASE_PROCESS_H

#include <stdatomic.h>

#include "base/status.h"
#include "cairn/private.h"
#include "cairn/runtime.h"

/* Makes cairn_is_forked_child true in any child forked from now on. Call it before the first
 * lock or thread is used. */
void cairn_watch_for_fork(void);

/* Fails in a forked child, which has none of the runtime's threads or device memory. */
cairn_status cairn_refuse_forked_child(void);

/* Set while this thread runs a host call's function or a dispatched routine, which must not launch
 * or wait. */
void cairn_set_in_host_function(bool inside);
bool cairn_in_host_function(void);

/* Fails wherever waiting for the device could never end. */
cairn_status cairn_check_may_wait(void);

/* When a wait should next check for an interrupt. CAIRN_NEVER if this thread has no such
 * check. */
int64_t cairn_next_interrupt_check(void);

/* Runs the caller's own code, so no lock may be held. */
cairn_status cairn_check_for_interrupt(void);

/* Prints a line on standard error, unless *said is already set. For trouble that loses nothing. */
void cairn_warn_once(atomic_bool *said, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

void cairn_count_one(cairn_counter counter);

/* This thread's label for ops, or `name` if it has none. */
const char *cairn_op_label_or(const char *name);

#endif
