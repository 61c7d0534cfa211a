/* The log of kernels that cairn/private_profile.h describes. While it is off, a kernel costs one
 * load. */
#ifndef CAIRN_BASE_KERNEL_LOG_H
#define CAIRN_BASE_KERNEL_LOG_H

#include "base/os.h"
#include "cairn/private_profile.h"

extern atomic_bool cairn_is_logging_kernels;
extern _Thread_local uint64_t cairn_launch_correlation;

/* That of the kernels which this thread runs next. It is set only while the log is on. */
extern _Thread_local cairn_kernel_site cairn_running_site;

static inline bool cairn_kernel_log_is_on(void) {
    return __builtin_expect(atomic_load_explicit(&cairn_is_logging_kernels, memory_order_relaxed),
                            0);
}

/* For work that this thread is launching. */
static inline uint64_t cairn_correlation(void) {
    return cairn_kernel_log_is_on() ? cairn_launch_correlation : 0;
}

/* The time, or 0 if the log is off. */
static inline int64_t cairn_kernel_begin(void) {
    return cairn_kernel_log_is_on() ? cairn_os_now_ns() : 0;
}

void cairn_kernel_log_add(int64_t began, const char *name, cairn_kernel_site site,
                          bool is_host_call) __attribute__((cold));

static inline void cairn_kernel_end(int64_t began, const char *name, bool is_host_call) {
    if (began)
        cairn_kernel_log_add(began, name, cairn_running_site, is_host_call);
}

#endif
