#include "base/process.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/affinity.h"
#include "base/arith.h"
#include "base/os.h"

enum { COUNTERS = CAIRN_COUNT_COMPILATIONS + 1, INTERRUPT_CHECK_NS = 50000000 };

static bool forked_child;
static atomic_int deterministic_level;
static _Thread_local bool in_host_function;
static _Thread_local const char *op_label;
static _Thread_local cairn_interrupt_check interrupt_check;

/* The queue's thread writes these, so they have cache lines apart from what callers read. */
static struct { _Alignas(CAIRN_CACHE_LINE) _Atomic uint64_t values[COUNTERS]; } counts;

const char *cairn_version(void) {
    return CAIRN_VERSION;
}

static void note_fork(void) {
    forked_child = true;
}
static void register_fork_handler(void) {
    pthread_atfork(NULL, NULL, note_fork);
}

void cairn_watch_for_fork(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
}

bool cairn_is_forked_child(void) {
    return forked_child;
}

cairn_status cairn_refuse_forked_child(void) {
    if (forked_child)
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "Cannot re-initialize NPU in forked subprocess. To use NPU with "
                          "multiprocessing, you must use the 'spawn' start method");
    return CAIRN_OK;
}

void cairn_set_in_host_function(bool inside) {
    in_host_function = inside;
    if (!inside)
        cairn_affinity_after_host_code();
}
bool cairn_in_host_function(void) {
    return in_host_function;
}

cairn_status cairn_check_may_wait(void) {
    if (in_host_function)
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "a host call's function or a dispatched routine cannot launch work or "
                          "wait for the device");
    return cairn_refuse_forked_child();
}

cairn_interrupt_check cairn_set_interrupt_check(cairn_interrupt_check check) {
    cairn_interrupt_check previous = interrupt_check;
    interrupt_check = check;
    return previous;
}

int64_t cairn_next_interrupt_check(void) {
    return interrupt_check ? cairn_os_now_ns() + INTERRUPT_CHECK_NS : CAIRN_NEVER;
}

cairn_status cairn_check_for_interrupt(void) {
    cairn_interrupt_check check = cairn_set_interrupt_check(NULL);
    bool is_interrupted = check && check();
    interrupt_check = check;
    if (is_interrupted)
        return CAIRN_FAIL(CAIRN_INTERRUPTED, "the wait was interrupted; the queued work goes on");
    return cairn_refuse_forked_child(); /* the check may have forked */
}

void cairn_warn_once(atomic_bool *said, const char *format, ...) {
    if (atomic_exchange(said, true))
        return;
    char text[2 * CAIRN_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "cairn: %s\n", text);
}

void cairn_count_one(cairn_counter counter) {
    atomic_fetch_add_explicit(&counts.values[counter], 1, memory_order_relaxed);
}

uint64_t cairn_count(cairn_counter counter) {
    return (unsigned)counter < COUNTERS ? atomic_load(&counts.values[counter]) : 0;
}

cairn_status cairn_set_deterministic_level(int level) {
    CAIRN_REQUIRE(level >= 0 && level <= 3,
                  "the deterministic level should be 0, 1, 2 or 3, not %d", level);
    atomic_store(&deterministic_level, level);
    return CAIRN_OK;
}

int cairn_get_deterministic_level(void) {
    return atomic_load(&deterministic_level);
}

const char *cairn_set_op_label(const char *label) {
    const char *previous = op_label;
    op_label = label;
    return previous;
}

const char *cairn_op_label_or(const char *name) {
    return op_label ? op_label : name;
}
