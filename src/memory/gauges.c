#include "memory/gauges.h"

#include <pthread.h>

#include "base/arith.h"
#include "base/os.h"
#include "base/process.h"
#include "cairn/private_memory.h"
#include "memory/pager/pager.h"

/* Half of the address space that a process usually has. */
#define ADDRESS_SPACE ((size_t)1 << 46)

enum { GAUGES = CAIRN_PINNED_RESERVED_BYTES + 1 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t most_active;

typedef struct account {
    cairn_gauge gauges[GAUGES];
    atomic_size_t limit_plus_one; /* 0 until a limit is set */
} account;

static account accounts[1 + CAIRN_MAX_DEVICES];

static bool is_known(int device) {
    return device >= CAIRN_ALL_DEVICES && device < CAIRN_MAX_DEVICES;
}

static account *account_of(int device) {
    return &accounts[device - CAIRN_ALL_DEVICES];
}

/* A forked child may have inherited the lock while it was held. It can only read figures. */
void cairn_memory_lock(void) {
    if (!cairn_is_forked_child())
        pthread_mutex_lock(&lock);
}

void cairn_memory_unlock(void) {
    if (!cairn_is_forked_child())
        pthread_mutex_unlock(&lock);
}

static void raise_one(cairn_gauge *gauge, int64_t amount) {
    gauge->current += amount;
    gauge->added += amount;
    if (gauge->current > gauge->peak)
        gauge->peak = gauge->current;
}

static void lower_one(cairn_gauge *gauge, int64_t amount) {
    gauge->current -= amount;
    gauge->removed += amount;
}

static inline void change_both(void (*change)(cairn_gauge *, int64_t), int device,
                               cairn_gauge_kind kind, int64_t amount) {
    change(&account_of(CAIRN_ALL_DEVICES)->gauges[kind], amount);
    if (device != CAIRN_ALL_DEVICES)
        change(&account_of(device)->gauges[kind], amount);
}

void cairn_gauge_add(int device, cairn_gauge_kind kind, int64_t change) {
    change_both(change > 0 ? raise_one : lower_one, device, kind, cairn_abs(change));
}

void cairn_count_taken(int device, size_t size) {
    change_both(raise_one, device, CAIRN_ALLOCATED_BYTES, (int64_t)size);
    change_both(raise_one, device, CAIRN_ALLOCATIONS, 1);
    change_both(raise_one, device, CAIRN_ACTIVE_BYTES, (int64_t)size);
    most_active =
        cairn_max(most_active, account_of(CAIRN_ALL_DEVICES)->gauges[CAIRN_ACTIVE_BYTES].current);
}

void cairn_count_freed(int device, size_t size) {
    change_both(lower_one, device, CAIRN_ALLOCATED_BYTES, (int64_t)size);
    change_both(lower_one, device, CAIRN_ALLOCATIONS, 1);
}

void cairn_count_recycled(int device, size_t size) {
    change_both(lower_one, device, CAIRN_ACTIVE_BYTES, (int64_t)size);
}

size_t cairn_gauge_current(int device, cairn_gauge_kind kind) {
    return (size_t)account_of(device)->gauges[kind].current;
}

static bool has_room(int device, size_t size) {
    return cairn_gauge_current(device, CAIRN_RESERVED_BYTES) + size <= cairn_memory_limit(device);
}

bool cairn_may_reserve(int device, size_t size) {
    return has_room(device, size) && has_room(CAIRN_ALL_DEVICES, size);
}

size_t cairn_most_active_bytes(void) {
    return (size_t)most_active;
}

cairn_gauge cairn_memory_gauge(int device, cairn_gauge_kind kind) {
    cairn_gauge gauge = {0};
    cairn_memory_lock();
    if (is_known(device) && (unsigned)kind < GAUGES)
        gauge = account_of(device)->gauges[kind];
    cairn_memory_unlock();
    return gauge;
}

void cairn_memory_reset_peaks(int device) {
    cairn_memory_lock();
    for (int kind = 0; is_known(device) && kind < GAUGES; kind++) {
        cairn_gauge *gauge = &account_of(device)->gauges[kind];
        gauge->peak = gauge->current;
    }
    cairn_memory_unlock();
}

void cairn_memory_reset_totals(int device) {
    cairn_memory_lock();
    for (int kind = 0; is_known(device) && kind < GAUGES; kind++) {
        cairn_gauge *gauge = &account_of(device)->gauges[kind];
        gauge->added = gauge->removed = 0;
    }
    cairn_memory_unlock();
}

size_t cairn_memory_total(void) {
    static atomic_size_t total;
    if (!atomic_load(&total))
        atomic_store(&total, cairn_os_memory_size());
    return atomic_load(&total);
}

/* SIZE_MAX + 1 wraps round to 0, which means that no limit is set. */
void cairn_memory_set_limit(int device, size_t bytes) {
    if (is_known(device))
        atomic_store(&account_of(device)->limit_plus_one, bytes + 1);
}

size_t cairn_memory_limit(int device) {
    if (!is_known(device))
        return 0;
    size_t own = atomic_load(&account_of(device)->limit_plus_one) - 1;
    size_t all = atomic_load(&account_of(CAIRN_ALL_DEVICES)->limit_plus_one) - 1;
    if (all == SIZE_MAX)
        all = cairn_pager_has_budget() ? ADDRESS_SPACE : cairn_memory_total();
    return own < all ? own : all;
}

static size_t room_on(int device) {
    size_t reserved = (size_t)cairn_memory_gauge(device, CAIRN_RESERVED_BYTES).current;
    size_t limit = cairn_memory_limit(device);
    limit = limit < cairn_memory_total() ? limit : cairn_memory_total();
    return limit > reserved ? limit - reserved : 0;
}

size_t cairn_memory_room(int device) {
    return (size_t)cairn_min((int64_t)room_on(device), (int64_t)room_on(CAIRN_ALL_DEVICES));
}
