/* Everything that Cairn asks of the operating system. */
#ifndef CAIRN_BASE_OS_H
#define CAIRN_BASE_OS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

#define CAIRN_HUGE_PAGE ((size_t)2 << 20)

int64_t cairn_os_now_ns(void);

/* Cores that this process may keep busy, after its affinity and its control group's quota. */
int cairn_os_core_count(void);
size_t cairn_os_memory_size(void);
size_t cairn_os_l2_cache_size(void);

/* "always", "madvise", "never" or "unavailable". */
const char *cairn_os_huge_page_policy(void);

/* Maps `size` bytes, a multiple of CAIRN_HUGE_PAGE, on huge pages where the system grants them.
 * Returns NULL on failure. */
void *cairn_os_map(size_t size, bool keep_after_fork);
void cairn_os_unmap(void *address, size_t size);

/* Starts a detached thread that takes no signals. */
cairn_status cairn_os_start_thread(const char *name, void *(*run)(void *), void *argument);

/* Sleeps while *word is `expected`, and may return early. */
void cairn_os_sleep_on(atomic_uint *word, unsigned expected);
void cairn_os_wake_all(atomic_uint *word);
void cairn_os_yield(void);

/* Gives this thread the default rounding and denormal handling, so that a result does not depend on
 * which thread made it. Returns the state to restore. */
uint64_t cairn_os_enter_default_float_mode(void);
void cairn_os_restore_float_mode(uint64_t mode);

#endif
