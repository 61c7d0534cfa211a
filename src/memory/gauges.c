#include "memory/gauges.h"

#include <pthread.h>

#include "base/arith.h"
#include "base/os.h"
#include "base/process.h"
#include "placement/pager.h"

/* Half of what a process usually has. */
#define ADDRESS_SPACE ((size_t)1 << 46)

enum { GAUGES = CAIRN_ALLOCATION_FAILURES + 1 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_gauge gauges[GAUGES];
static int64_t most_active;
static atomic_size_t limit = SIZE_MAX;

/* A forked child may have inherited the lock while it was held. It can only read figures. */
void cairn_memory_lock(void) {
    if (!cairn_is_forked_child())
        pthread_mutex_lock(&lock);
}

void cairn_memory_unlock(void) {
    if (!cairn_is_forked_child())
        pthread_mutex_unlock(&lock);
}

void cairn_gauge_add(cairn_gauge_kind kind, int64_t change) {
    cairn_gauge *gauge = &gauges[kind];
    gauge->current += change;
    gauge->peak = cairn_max(gauge->peak, gauge->current);
    *(change > 0 ? &gauge->added : &gauge->removed) += cairn_abs(change);
    if (kind == CAIRN_ACTIVE_BYTES)
        most_active = cairn_max(most_active, gauge->current);
}

size_t cairn_gauge_current(cairn_gauge_kind kind) {
    return (size_t)gauges[kind].current;
}

size_t cairn_most_active_bytes(void) {
    return (size_t)most_active;
}

cairn_gauge cairn_memory_gauge(cairn_gauge_kind kind) {
    cairn_gauge gauge = {0};
    cairn_memory_lock();
    if ((unsigned)kind < GAUGES)
        gauge = gauges[kind];
    cairn_memory_unlock();
    return gauge;
}

void cairn_memory_reset_peaks(void) {
    cairn_memory_lock();
    for (int kind = 0; kind < GAUGES; kind++)
        gauges[kind].peak = gauges[kind].current;
    cairn_memory_unlock();
}

void cairn_memory_reset_totals(void) {
    cairn_memory_lock();
    for (int kind = 0; kind < GAUGES; kind++)
        gauges[kind].added = gauges[kind].removed = 0;
    cairn_memory_unlock();
}

size_t cairn_memory_total(void) {
    static atomic_size_t total;
    if (!atomic_load(&total))
        atomic_store(&total, cairn_os_memory_size());
    return atomic_load(&total);
}

void cairn_memory_set_limit(size_t bytes) {
    atomic_store(&limit, bytes);
}

size_t cairn_memory_limit(void) {
    size_t bytes = atomic_load(&limit);
    if (bytes != SIZE_MAX)
        return bytes;
    return cairn_pager_has_budget() ? ADDRESS_SPACE : cairn_memory_total();
}
