/* What Cairn asks of the operating system, apart from files and pages. */
#ifndef CAIRN_BASE_OS_H
#define CAIRN_BASE_OS_H

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

/* A deadline is a reading of this clock. */
int64_t cairn_os_now_ns(void);

#define CAIRN_NEVER INT64_MAX

static inline bool cairn_has_passed(int64_t deadline) {
    return deadline != CAIRN_NEVER && cairn_os_now_ns() >= deadline;
}

/* Cores that this process may keep busy, after its affinity and its control group's quota. */
int cairn_os_core_count(void);
size_t cairn_os_memory_size(void);
size_t cairn_os_l2_cache_size(void);

/* "always", "madvise", "never" or "unavailable". */
const char *cairn_os_huge_page_policy(void);

/* A write to a closed socket, or past a limit on file size, raises a signal that ends the process.
 * Between these two calls, on this thread, it only fails. */
typedef struct cairn_muted {
    sigset_t before;
} cairn_muted;

cairn_muted cairn_os_mute_write_signals(void);
void cairn_os_unmute(const cairn_muted *muted);

/* Starts a detached thread that takes no signals, and that OpenMP's binding does not confine. */
cairn_status cairn_os_start_thread(const char *name, void *(*run)(void *), void *argument);

/* Sleeps while *word is `expected`, at most until the deadline, and may return early. */
void cairn_os_sleep_on(atomic_uint *word, unsigned expected, int64_t deadline);
void cairn_os_wake_all(atomic_uint *word);
void cairn_os_sleep_until(int64_t deadline);
void cairn_os_yield(void);

/* Gives this thread the default rounding and denormal handling, so that a result does not depend on
 * which thread made it. Returns the state to restore. */
uint64_t cairn_os_enter_default_float_mode(void);
void cairn_os_restore_float_mode(uint64_t mode);

#endif
