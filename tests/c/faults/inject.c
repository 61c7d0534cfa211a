#include "inject.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static fault armed;
static atomic_bool is_armed;
static atomic_int calls;

void arm(fault wanted) {
    armed = wanted;
    atomic_store(&is_armed, true);
}

int disarm(void) {
    atomic_store(&is_armed, false);
    return atomic_load(&calls);
}

static bool fails(fault_kind kind, int error) {
    if (!atomic_load(&is_armed) || kind != armed.kind)
        return false;
    int number = atomic_fetch_add(&calls, 1) + 1;
    if (number < armed.number || (number > armed.number && !armed.lasts))
        return false;
    errno = error;
    return true;
}

/* CMakeLists.txt reads the names from the lines that start with WRAP. */
// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the linker's names
#define WRAP_BY_HAND(name, type, parameters)                                                       \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters

#define WRAP(name, kind, error, type, failure, parameters, ...)                                    \
    WRAP_BY_HAND(name, type, parameters) {                                                         \
        return fails(FAULT_##kind, error) ? (failure) : __real_##name(__VA_ARGS__);                \
    }

// clang-format off
WRAP(malloc, ALLOCATION, ENOMEM, void *, NULL, (size_t a), a)
WRAP(calloc, ALLOCATION, ENOMEM, void *, NULL, (size_t a, size_t b), a, b)
WRAP(realloc, ALLOCATION, ENOMEM, void *, NULL, (void *a, size_t b), a, b)
WRAP(aligned_alloc, ALLOCATION, ENOMEM, void *, NULL, (size_t a, size_t b), a, b)
WRAP(strdup, ALLOCATION, ENOMEM, char *, NULL, (const char *a), a)
WRAP(open_memstream, ALLOCATION, ENOMEM, FILE *, NULL, (char **a, size_t *b), a, b)
WRAP(pthread_setspecific, ALLOCATION, ENOMEM, int, ENOMEM, (pthread_key_t a, const void *b), a, b)
#if CAIRN_HAVE_ZSTD
WRAP(ZSTD_createCCtx, ALLOCATION, ENOMEM, void *, NULL, (void), )
WRAP(ZSTD_createDCtx, ALLOCATION, ENOMEM, void *, NULL, (void), )
#endif

WRAP(mmap, MAPPING, ENOMEM, void *, MAP_FAILED, (void *a, size_t b, int c, int d, int e, off_t f), a, b, c, d, e, f)
WRAP(mremap, MAPPING, ENOMEM, void *, MAP_FAILED, (void *a, size_t b, size_t c, int d, void *e), a, b, c, d, e)
WRAP(mprotect, MAPPING, ENOMEM, int, -1, (void *a, size_t b, int c), a, b, c)

WRAP(pthread_create, THREAD, EAGAIN, int, EAGAIN, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d), a, b, c, d)

WRAP(open, FILE, EMFILE, int, -1, (const char *a, int b, mode_t c), a, b, c)
WRAP(fopen, FILE, EMFILE, FILE *, NULL, (const char *a, const char *b), a, b)
WRAP(opendir, FILE, EMFILE, DIR *, NULL, (const char *a), a)
WRAP(mkdir, FILE, ENOSPC, int, -1, (const char *a, mode_t b), a, b)
WRAP(mkdtemp, FILE, ENOSPC, char *, NULL, (char *a), a)
WRAP(rename, FILE, ENOSPC, int, -1, (const char *a, const char *b), a, b)
WRAP(read, FILE, EIO, ssize_t, -1, (int a, void *b, size_t c), a, b, c)
WRAP(write, FILE, ENOSPC, ssize_t, -1, (int a, const void *b, size_t c), a, b, c)
WRAP(pread, FILE, EIO, ssize_t, -1, (int a, void *b, size_t c, off_t d), a, b, c, d)
WRAP(preadv, FILE, EIO, ssize_t, -1, (int a, const void *b, int c, off_t d), a, b, c, d)
WRAP(pwrite, FILE, ENOSPC, ssize_t, -1, (int a, const void *b, size_t c, off_t d), a, b, c, d)
WRAP(fstat, FILE, EIO, int, -1, (int a, void *b), a, b)
WRAP(fallocate, FILE, ENOSPC, int, -1, (int a, int b, off_t c, off_t d), a, b, c, d)
WRAP(fdatasync, FILE, EIO, int, -1, (int a), a)

WRAP(pipe2, COMPILER, EMFILE, int, -1, (int *a, int b), a, b)
WRAP(posix_spawn, COMPILER, EAGAIN, int, EAGAIN, (pid_t *a, const char *b, const void *c, const void *d, char **e, char **f), a, b, c, d, e, f)
WRAP(dlopen, COMPILER, ENOMEM, void *, __real_dlopen("/", 2), (const char *a, int b), a, b)

WRAP(connect, PEER, ETIMEDOUT, int, -1, (int a, const void *b, unsigned c), a, b, c)
// clang-format on

static _Thread_local bool awaits_reply;

WRAP_BY_HAND(send, ssize_t, (int link, const void *data, size_t size, int flags)) {
    awaits_reply = true;
    return __real_send(link, data, size, flags);
}

/* The server is sent the command, and its answer is lost. */
WRAP_BY_HAND(recv, ssize_t, (int link, void *data, size_t size, int flags)) {
    bool is_first = awaits_reply;
    awaits_reply = false;
    return is_first && fails(FAULT_PEER, ETIMEDOUT) ? -1 : __real_recv(link, data, size, flags);
}
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
