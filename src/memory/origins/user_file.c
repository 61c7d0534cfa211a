#include "memory/origins/user_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/os.h"
#include "base/pages.h"
#include "base/table.h"
#include "memory/pager/budget.h"
#include "memory/stores/store.h"

enum {
    /* A file's times move in steps of at most this, or of two seconds if they have no fraction. */
    CLOCK_STEP_NS = 20000000,
    COARSE_CLOCK_STEP_NS = 2000000000,
    /* The rest of the process's descriptors are its own. */
    DESCRIPTORS_PER_FILE = 4
};

typedef struct user_file {
    cairn_origin origin;
    int descriptor;
    atomic_bool refuses_direct;
    struct stat facts; /* when it was opened */
    /* These are under the lock. */
    struct user_file *next;
    struct timespec status_changed;
    uint64_t status; /* a hash of what changes that time, apart from the contents */
    bool was_written;
    char path[];
} user_file;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static user_file *files;

static cairn_status fail(const char *deed, const char *path) {
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot %s %s: %s", deed, path, strerror(errno));
}

static cairn_status fail_as_written(const user_file *self) {
    return CAIRN_FAIL(CAIRN_INVALID_DATA,
                      "%s has been changed in place since tensors were loaded from it, and under a "
                      "RAM budget they are read from there. Load them again",
                      self->path);
}

/* Direct I/O moves whole, aligned units, and a file's tensors are rarely aligned. So the units go
 * to the aligned middle of `data`, and the last few aside, and the bytes then slide down. That is
 * quicker than a bounce buffer, since it writes the cache lines that it has just read. */
static ssize_t read_direct(const user_file *self, char *data, int64_t size, int64_t at) {
    _Alignas(CAIRN_IO_UNIT) char aside[3 * CAIRN_IO_UNIT];
    const int64_t lead = at % CAIRN_IO_UNIT;
    char *middle = data + cairn_min((int64_t)(-(uintptr_t)data % CAIRN_IO_UNIT), size);
    const int64_t length = (data + size - middle) / CAIRN_IO_UNIT * CAIRN_IO_UNIT;
    const struct iovec places[] = {
        {middle, (size_t)length},
        {aside, (size_t)(cairn_round_up(lead + size, CAIRN_IO_UNIT) - length)}};
    ssize_t got = preadv(self->descriptor, places + (length == 0), 1 + (length > 0), at - lead);
    if (got < 0)
        return got;
    got = cairn_clamp(got - lead, 0, size);
    const int64_t slid = cairn_clamp(length - lead, 0, got);
    if (slid > 0 && middle + lead != data)
        memmove(data, middle + lead, (size_t)slid);
    memcpy(data + slid, aside + (length > 0 ? 0 : lead), (size_t)(got - slid));
    return got;
}

/* With no budget, the page cache is welcome. The kernel drops only whole folios from it. */
static ssize_t read_cached(const user_file *self, char *data, int64_t size, int64_t at) {
    ssize_t got = pread(self->descriptor, data, (size_t)size, at);
    const int64_t start = at - at % (int64_t)CAIRN_HUGE_PAGE;
    if (got > 0 && cairn_pager_has_budget())
        posix_fadvise(self->descriptor, start, cairn_round_up(at + got, CAIRN_HUGE_PAGE) - start,
                      POSIX_FADV_DONTNEED);
    return got;
}

/* Threads share the descriptor's flag, so one may find it changed under its read. */
static ssize_t read_some(user_file *self, char *data, int64_t size, int64_t at) {
    for (int refusals = 0;;) {
        bool is_direct = cairn_pager_has_budget() && !atomic_load(&self->refuses_direct);
        ssize_t got = fcntl(self->descriptor, F_SETFL, is_direct ? O_DIRECT : 0);
        if (got == 0)
            got = (is_direct ? read_direct : read_cached)(self, data, size, at);
        if (got >= 0 || (errno != EINTR && (errno != EINVAL || ++refusals > 3)))
            return got;
        if (errno == EINVAL && is_direct) {
            atomic_store(&self->refuses_direct, true);
            posix_fadvise(self->descriptor, 0, 0, POSIX_FADV_RANDOM);
        }
    }
}

static cairn_status read_range(cairn_origin *origin, int64_t offset, int64_t size, char *data) {
    user_file *self = (user_file *)origin;
    for (int64_t done = 0; done < size;) {
        ssize_t got = read_some(self, data + done, size - done, offset + done);
        if (got == 0)
            return fail_as_written(self);
        if (got < 0 && errno == ESTALE)
            return CAIRN_FAIL(CAIRN_INVALID_DATA, "%s has been deleted on its server", self->path);
        if (got < 0)
            return fail("read", self->path);
        done += got;
    }
    return CAIRN_OK;
}

static void close_file(cairn_origin *origin) {
    user_file *self = (user_file *)origin;
    pthread_mutex_lock(&lock);
    user_file **link = &files;
    while (*link != self)
        link = &(*link)->next;
    *link = self->next;
    pthread_mutex_unlock(&lock);
    close(self->descriptor);
    free(self);
}

static bool same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

static uint64_t status_of(int descriptor, const struct stat *facts) {
    char link[32];
    char name[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    const uint64_t words[] = {facts->st_nlink, facts->st_mode, facts->st_uid, facts->st_gid};
    ssize_t length = readlink(link, name, sizeof name);
    return cairn_hash_bytes(cairn_hash_bytes(0, words, sizeof words), name,
                            (size_t)cairn_max(length, 0));
}

/* A writer can put the time of modification back, but not that of the last change of status. So
 * that counts as a write too, unless a new name, link, owner or mode explains it. Needs the lock.
 */
static cairn_status look_for_writes(user_file *self) {
    struct stat now;
    if (fstat(self->descriptor, &now) != 0)
        return fail("examine", self->path);
    self->was_written |=
        now.st_size != self->facts.st_size || !same_time(now.st_mtim, self->facts.st_mtim);
    if (!same_time(now.st_ctim, self->status_changed)) {
        uint64_t status = status_of(self->descriptor, &now);
        self->was_written |= status == self->status;
        self->status = status;
        self->status_changed = now.st_ctim;
    }
    return self->was_written ? fail_as_written(self) : CAIRN_OK;
}

cairn_status cairn_user_file_check(cairn_origin *file) {
    pthread_mutex_lock(&lock);
    cairn_status status = look_for_writes((user_file *)file);
    pthread_mutex_unlock(&lock);
    return status;
}

bool cairn_user_file_is(const cairn_origin *file, const struct stat *facts) {
    const user_file *self = (const user_file *)file;
    return self->facts.st_dev == facts->st_dev && self->facts.st_ino == facts->st_ino;
}

const char *cairn_user_file_path(const cairn_origin *file) {
    return ((const user_file *)file)->path;
}

int64_t cairn_user_file_size(const cairn_origin *file) {
    return ((const user_file *)file)->facts.st_size;
}

uint64_t cairn_user_file_inode(const cairn_origin *file) {
    return ((const user_file *)file)->facts.st_ino;
}

bool cairn_user_file_is_open(const struct stat *facts) {
    pthread_mutex_lock(&lock);
    const user_file *file = files;
    while (file && !cairn_user_file_is(&file->origin, facts))
        file = file->next;
    pthread_mutex_unlock(&lock);
    return file != NULL;
}

cairn_status cairn_user_file_check_range(const cairn_origin *file, int64_t offset, int64_t size) {
    const user_file *self = (const user_file *)file;
    const int64_t length = self->facts.st_size;
    CAIRN_REQUIRE(offset >= 0 && size >= 0 && offset <= length && size <= length - offset,
                  "%s has %" PRId64 " bytes, so it cannot hold %" PRIu64 " from byte %" PRIu64
                  " on",
                  self->path, length, (uint64_t)size, (uint64_t)offset);
    return CAIRN_OK;
}

/* A file whose last reference has gone stays in the list until it is closed. */
static bool try_holding(cairn_origin *origin) {
    int count = atomic_load(&origin->references);
    while (count > 0 && !atomic_compare_exchange_weak(&origin->references, &count, count + 1))
        continue;
    return count > 0;
}

static cairn_status find_open(const char *path, const struct stat *facts, cairn_origin **out) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    rlim_t count = 0;
    getrlimit(RLIMIT_NOFILE, &limit);
    pthread_mutex_lock(&lock);
    for (user_file *file = files; file && !*out; file = file->next, count++)
        if (cairn_user_file_is(&file->origin, facts) && look_for_writes(file) == CAIRN_OK &&
            try_holding(&file->origin))
            *out = &file->origin;
    pthread_mutex_unlock(&lock);
    if (*out || count < limit.rlim_cur / DESCRIPTORS_PER_FILE)
        return CAIRN_OK;
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR,
                      "cannot keep %s open: tensors lie in %ju files already, a quarter of the "
                      "process's limit. Raise that, with ulimit -n",
                      path, (uintmax_t)count);
}

/* From here on, every write must move the file's times. One through a mapping does so only if its
 * page is clean, and none does within the step of the clock that made the latest. */
static void make_writes_show(int descriptor, const struct stat *facts) {
    struct timespec now;
    fdatasync(descriptor);
    clock_gettime(CLOCK_REALTIME, &now);
    const double age = (double)(now.tv_sec - facts->st_ctim.tv_sec) * 1e9 +
                       (double)(now.tv_nsec - facts->st_ctim.tv_nsec);
    const double step = facts->st_ctim.tv_nsec ? CLOCK_STEP_NS : COARSE_CLOCK_STEP_NS;
    if (age >= 0 && age < step)
        cairn_os_sleep_until(cairn_os_now_ns() + (int64_t)(step - age));
}

/* Takes the descriptor over, and sets it to -1, unless the file is open already. */
static cairn_status adopt(const char *path, int *descriptor, cairn_origin **out) {
    struct stat facts;
    if (fstat(*descriptor, &facts) != 0)
        return fail("examine", path);
    CAIRN_REQUIRE(S_ISREG(facts.st_mode), "%s is not a regular file", path);
    CAIRN_TRY(find_open(path, &facts, out));
    if (*out)
        return CAIRN_OK;
    user_file *self = calloc(1, sizeof *self + strlen(path) + 1);
    if (!self)
        return CAIRN_NO_HEAP("a file");
    if (cairn_pager_has_budget())
        make_writes_show(*descriptor, &facts);
    self->origin = (cairn_origin){read_range, close_file, &self->origin, 1};
    self->descriptor = *descriptor;
    self->facts = facts;
    self->status_changed = facts.st_ctim;
    self->status = status_of(*descriptor, &facts);
    memcpy(self->path, path, strlen(path) + 1);
    pthread_mutex_lock(&lock);
    self->next = files;
    files = self;
    pthread_mutex_unlock(&lock);
    *descriptor = -1;
    *out = &self->origin;
    return CAIRN_OK;
}

cairn_status cairn_user_file_open(const char *path, cairn_origin **out) {
    *out = NULL;
    int descriptor =
        open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK); /* a pipe would wait */
    if (descriptor < 0)
        return fail("open", path);
    cairn_status status = adopt(path, &descriptor, out);
    if (descriptor >= 0)
        close(descriptor);
    return status;
}
