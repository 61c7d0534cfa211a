#include "base/kernel_log.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/process.h"
#include "base/status.h"

typedef struct kernel_log {
    cairn_kernel_record *records; /* with times on the monotonic clock */
    int count, capacity;
    bool has_lost_some;
} kernel_log;

atomic_bool cairn_is_logging_kernels;
_Thread_local uint64_t cairn_launch_correlation;
_Thread_local cairn_kernel_site cairn_running_site;

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static kernel_log kernels;

void cairn_kernel_log_correlate(uint64_t correlation) {
    cairn_launch_correlation = correlation;
}

void cairn_kernel_log_enable(bool is_on) {
    atomic_store(&cairn_is_logging_kernels, is_on);
}

void cairn_kernel_log_add(int64_t began, const char *name, cairn_kernel_site site,
                          bool is_host_call) {
    int64_t ended = cairn_os_now_ns();
    if (!cairn_kernel_log_is_on() || cairn_is_forked_child())
        return;
    char *own = strdup(name);
    pthread_mutex_lock(&log_lock);
    /* Not CAIRN_RESERVE, whose failure would replace the message of a kernel that has failed. */
    if (kernels.count == kernels.capacity && kernels.count < INT_MAX / 4) {
        int capacity = 2 * kernels.count + 256;
        void *grown = realloc(kernels.records, (size_t)capacity * sizeof *kernels.records);
        if (grown) {
            kernels.records = grown;
            kernels.capacity = capacity;
        }
    }
    if (own && kernels.count < kernels.capacity) {
        kernels.records[kernels.count++] =
            (cairn_kernel_record){own, began, ended, site, is_host_call};
    } else {
        kernels.has_lost_some = true;
        free(own);
    }
    pthread_mutex_unlock(&log_lock);
}

static int64_t shift_to_unix_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec - cairn_os_now_ns();
}

cairn_status cairn_kernel_log_drain(void (*visit)(const cairn_kernel_record *record, void *context),
                                    void *context) {
    if (cairn_is_forked_child()) /* it runs no kernels, and its parent may have held the lock */
        return CAIRN_OK;
    pthread_mutex_lock(&log_lock);
    kernel_log taken = kernels;
    kernels = (kernel_log){0};
    pthread_mutex_unlock(&log_lock);
    int64_t shift = shift_to_unix_time();
    for (int i = 0; i < taken.count; i++) {
        cairn_kernel_record *record = &taken.records[i];
        record->began += shift;
        record->ended += shift;
        if (visit)
            visit(record, context);
        free(record->name);
    }
    free(taken.records);
    return taken.has_lost_some ? CAIRN_NO_HEAP("the profile's kernels") : CAIRN_OK;
}
