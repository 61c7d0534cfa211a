#include "base/os.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/affinity.h"
#include "base/arith.h"
#include "base/cgroup.h"

enum { THREAD_STACK_SIZE = 8 << 20, USUAL_L2_SIZE = 512 << 10, LINE_SIZE = 512 };

int64_t cairn_os_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int cairn_os_core_count(void) {
    int64_t cores = cairn_affinity_core_count();
    cores = cores > 0 ? cores : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)cairn_max(cairn_min(cores, cairn_cgroup_core_limit("")), 1);
}

size_t cairn_os_memory_size(void) {
    int64_t size = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return (size_t)cairn_min(size, cairn_cgroup_memory_limit(""));
}

size_t cairn_os_l2_cache_size(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    long size = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (size > 0)
        return (size_t)size;
#endif
    return USUAL_L2_SIZE;
}

const char *cairn_os_huge_page_policy(void) {
    char line[LINE_SIZE];
    FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re");
    bool is_known = file && fgets(line, sizeof line, file);
    if (file)
        fclose(file);
    if (!is_known)
        return "unavailable";
    if (strstr(line, "[always]"))
        return "always";
    return strstr(line, "[madvise]") ? "madvise" : "never";
}

static const int write_signals[] = {SIGPIPE, SIGXFSZ};

cairn_muted cairn_os_mute_write_signals(void) {
    cairn_muted muted;
    sigset_t blocked;
    sigemptyset(&blocked);
    for (int i = 0; i < CAIRN_LENGTH(write_signals); i++)
        sigaddset(&blocked, write_signals[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &muted.before);
    return muted;
}

void cairn_os_unmute(const cairn_muted *muted) {
    sigset_t raised;
    sigemptyset(&raised);
    for (int i = 0; i < CAIRN_LENGTH(write_signals); i++)
        if (!sigismember(&muted->before, write_signals[i]))
            sigaddset(&raised, write_signals[i]);
    while (sigtimedwait(&raised, NULL, &(struct timespec){0}) > 0) {
    }
    pthread_sigmask(SIG_SETMASK, &muted->before, NULL);
}

typedef struct thread_start {
    void *(*run)(void *);
    void *argument;
    bool openmp_binds;
} thread_start;

static void *begin_thread(void *given) {
    thread_start start = *(thread_start *)given;
    free(given);
    cairn_affinity_adopt_thread(start.openmp_binds);
    return start.run(start.argument);
}

static int create_unbound(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    cairn_unbound unbound;
    thread_start *start = malloc(sizeof *start);
    if (!start)
        return ENOMEM;
    cairn_affinity_unbind(&unbound);
    *start = (thread_start){run, argument, unbound.openmp_binds};
    int error = pthread_create(thread, attributes, begin_thread, start);
    cairn_affinity_rebind(&unbound);
    if (error)
        free(start);
    return error;
}

cairn_status cairn_os_start_thread(const char *name, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_SIZE);
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    /* Faults must still reach the host's crash handler. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    int error = create_unbound(&thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (error)
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot start the %s thread: %s", name,
                          strerror(error));
    pthread_setname_np(thread, name);
    pthread_detach(thread);
    return CAIRN_OK;
}

void cairn_os_sleep_on(atomic_uint *word, unsigned expected, int64_t deadline) {
    const struct timespec until = {deadline / 1000000000, deadline % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected,
            deadline == CAIRN_NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
}

void cairn_os_wake_all(atomic_uint *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

void cairn_os_sleep_until(int64_t deadline) {
    atomic_uint unchanging = 0;
    while (!cairn_has_passed(deadline))
        cairn_os_sleep_on(&unchanging, 0, deadline);
}

void cairn_os_yield(void) {
    sched_yield();
}

#if defined(__x86_64__)
enum { DEFAULT_FLOAT_MODE = 0x1F80, FLOAT_CONTROL_BITS = 0xFFC0 };
static uint64_t get_float_mode(void) {
    return __builtin_ia32_stmxcsr();
}
static void set_float_mode(uint64_t mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { DEFAULT_FLOAT_MODE = 0, FLOAT_CONTROL_BITS = 0x7C89F00 };
static uint64_t get_float_mode(void) {
    uint64_t mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
enum { DEFAULT_FLOAT_MODE = 0, FLOAT_CONTROL_BITS = 0 };
static uint64_t get_float_mode(void) {
    return 0;
}
static void set_float_mode(uint64_t mode) {
    (void)mode;
}
#endif

uint64_t cairn_os_enter_default_float_mode(void) {
    uint64_t mode = get_float_mode();
    if ((mode & FLOAT_CONTROL_BITS) != DEFAULT_FLOAT_MODE)
        set_float_mode(DEFAULT_FLOAT_MODE);
    return mode;
}

void cairn_os_restore_float_mode(uint64_t mode) {
    if ((mode & FLOAT_CONTROL_BITS) != DEFAULT_FLOAT_MODE)
        set_float_mode(mode);
}
