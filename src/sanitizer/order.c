#include "sanitizer/order.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/process.h"

atomic_bool cairn_sanitizing;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_strand *strands; /* those that have a number, the highest first */
static cairn_vector_clock host;
static _Thread_local cairn_sanitizer_scope scope;

void cairn_sanitizer_lock(void) {
    pthread_mutex_lock(&lock);
}

void cairn_sanitizer_unlock(void) {
    pthread_mutex_unlock(&lock);
}

cairn_sanitizer_scope *cairn_sanitizer_thread_scope(void) {
    return &scope;
}

const cairn_vector_clock *cairn_host_clock(void) {
    return &host;
}

void cairn_sanitizer_out_of_memory(void) {
    static atomic_bool has_said;
    atomic_store(&cairn_sanitizing, false);
    cairn_warn_once(&has_said, "the sanitizer is out of host memory, and checks nothing more");
}

void cairn_vector_clock_clear(cairn_vector_clock *clock) {
    free(clock->epochs);
    *clock = (cairn_vector_clock){0};
}

static bool widen(cairn_vector_clock *clock, int count) {
    if (count <= clock->count)
        return true;
    uint64_t *epochs = realloc(clock->epochs, (size_t)count * sizeof *epochs);
    if (!epochs) {
        cairn_sanitizer_out_of_memory();
        return false;
    }
    memset(epochs + clock->count, 0, (size_t)(count - clock->count) * sizeof *epochs);
    *clock = (cairn_vector_clock){epochs, count};
    return true;
}

static bool join(cairn_vector_clock *clock, const cairn_vector_clock *other) {
    if (!widen(clock, other->count))
        return false;
    for (int i = 0; i < other->count; i++)
        if (clock->epochs[i] < other->epochs[i])
            clock->epochs[i] = other->epochs[i];
    return true;
}

static void give_number(cairn_strand *strand) {
    strand->number = strands ? strands->number + 1 : 1;
    strand->next = strands;
    strands = strand;
}

bool cairn_strand_enter(cairn_strand *strand) {
    if (strand->number == 0)
        give_number(strand);
    if (!widen(&strand->clock, strand->number + 1) || !join(&strand->clock, &host))
        return false;
    if (cairn_epoch_in(&strand->clock, strand) == 0)
        strand->clock.epochs[strand->number] = 1;
    return true;
}

/* Puts `point` after the strand's work so far, and not after its later work. */
static void hand_on(cairn_strand *strand, cairn_vector_clock *point) {
    if (cairn_strand_enter(strand) && join(point, &strand->clock))
        strand->clock.epochs[strand->number]++;
}

void cairn_order_record(cairn_vector_clock *point, cairn_strand *strand) {
    if (!strand)
        return;
    cairn_sanitizer_lock();
    for (int i = 0; i < point->count; i++)
        point->epochs[i] = 0;
    hand_on(strand, point);
    if (scope.after)
        join(point, scope.after);
    cairn_sanitizer_unlock();
}

void cairn_order_merge(cairn_vector_clock *point, const cairn_vector_clock *other) {
    cairn_sanitizer_lock();
    join(point, other);
    cairn_sanitizer_unlock();
}

void cairn_order_wait(cairn_strand *strand, const cairn_vector_clock *point) {
    if (strand)
        cairn_order_merge(&strand->clock, point);
}

void cairn_order_host_after(const cairn_vector_clock *point) {
    cairn_sanitizer_lock();
    if (!scope.is_async)
        join(&host, point);
    cairn_sanitizer_unlock();
}

void cairn_order_host_after_strand(cairn_strand *strand) {
    cairn_sanitizer_lock();
    if (strand && !scope.is_async)
        hand_on(strand, &host);
    cairn_sanitizer_unlock();
}

void cairn_order_host_after_device(int device) {
    cairn_sanitizer_lock();
    for (cairn_strand *strand = strands; strand && !scope.is_async; strand = strand->next)
        if (!strand->capture && (device == CAIRN_ALL_DEVICES || strand->device == device))
            hand_on(strand, &host);
    cairn_sanitizer_unlock();
}

bool cairn_sanitizer_is_on(void) {
    return cairn_is_sanitizing();
}

void cairn_sanitizer_switch(bool on) {
    if (cairn_is_forked_child() || atomic_exchange(&cairn_sanitizing, on) || !on)
        return;
    cairn_sanitizer_lock();
    for (cairn_strand *strand = strands; strand; strand = strand->next)
        hand_on(strand, &host);
    cairn_sanitizer_unlock();
}

cairn_strand *cairn_strand_create(void) {
    if (cairn_is_forked_child())
        return NULL;
    cairn_sanitizer_lock();
    cairn_strand *strand = strands;
    while (strand && !strand->is_spare)
        strand = strand->next;
    if (strand)
        strand->is_spare = false;
    else if ((strand = calloc(1, sizeof *strand)) != NULL)
        give_number(strand);
    cairn_sanitizer_unlock();
    return strand;
}

void cairn_strand_destroy(cairn_strand *strand) {
    if (!strand || cairn_is_forked_child())
        return;
    cairn_sanitizer_lock();
    hand_on(strand, &host);
    strand->is_spare = true;
    cairn_sanitizer_unlock();
}
