#include "base/os.h"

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

#include "base/arith.h"

enum { THREAD_STACK_SIZE = 8 << 20, USUAL_L2_SIZE = 512 << 10, LINE_SIZE = 512 };

int64_t cairn_os_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool read_line(const char *folder, const char *name, char line[LINE_SIZE]) {
    char path[2 * LINE_SIZE];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool found = fgets(line, LINE_SIZE, file) != NULL;
    fclose(file);
    return found;
}

/* A limit file holds "max", an amount, or an amount and the period to divide it by. */
static int64_t read_limit(const char *folder, const char *name) {
    char line[LINE_SIZE];
    if (!read_line(folder, name, line))
        return INT64_MAX;
    char *rest = NULL;
    int64_t amount = strtoll(line, &rest, 10);
    int64_t period = strtoll(rest, NULL, 10);
    if (amount <= 0)
        return INT64_MAX;
    return period > 0 ? cairn_ceil_div(amount, period) : amount;
}

/* The tightest limit from this process's version 2 control group up to the root. */
static int64_t group_limit(const char *name) {
    static const char root[] = "/sys/fs/cgroup";
    char line[LINE_SIZE];
    char folder[LINE_SIZE + sizeof root];
    bool unified = read_line("/proc/self", "cgroup", line) && strncmp(line, "0::", 3) == 0;
    const char *group = unified ? line + 3 : "";
    snprintf(folder, sizeof folder, "%s%.*s", root, (int)strcspn(group, "\n"), group);
    int64_t limit = INT64_MAX;
    for (char *end = folder + strlen(folder); end && end >= folder + strlen(root);
         end = strrchr(folder, '/')) {
        *end = '\0';
        limit = cairn_min(limit, read_limit(folder, name));
    }
    return limit;
}

int cairn_os_core_count(void) {
    cpu_set_t allowed;
    int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : sysconf(_SC_NPROCESSORS_ONLN);
    cores = cairn_min(cores, group_limit("cpu.max"));
    int64_t quota = read_limit("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us");
    int64_t period = read_limit("/sys/fs/cgroup/cpu", "cpu.cfs_period_us");
    if (quota != INT64_MAX && period != INT64_MAX)
        cores = cairn_min(cores, cairn_ceil_div(quota, period));
    return (int)cairn_max(cores, 1);
}

size_t cairn_os_memory_size(void) {
    int64_t size = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    size = cairn_min(size, group_limit("memory.max"));
    return (size_t)cairn_min(size, read_limit("/sys/fs/cgroup/memory", "memory.limit_in_bytes"));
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
    if (!read_line("/sys/kernel/mm/transparent_hugepage", "enabled", line))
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
    int error = pthread_create(&thread, &attributes, run, argument);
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
