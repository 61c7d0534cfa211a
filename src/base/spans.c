/* Events are written as they end, so a profile's memory is bounded, and the file of a process that
 * was killed lacks only its last few and the closing bracket, which viewers do without. */
#include "base/spans.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/list.h"
#include "base/process.h"
#include "base/settings.h"
#include "cairn/profile.h"

enum {
    TEXT_SIZE = 64 << 10,
    LONGEST_NAME = 200,
    LONGEST_EVENT = 2 * LONGEST_NAME,
    /* No thread id is larger, so tracks that are numbered from here never collide with threads
     * in another tool's trace. */
    THREAD_IDS = 1 << 22
};

static const char *const track_names[] = {"caller", "queue", "worker", "tier moves"};

/* No stdio stream is used, because a forked child would write its buffer a second time. */
struct cairn_profile {
    int file, error, process;
    int64_t start;
    cairn_list tracks; /* the numbers of those that have been named */
    cairn_profile *next;
    char path[PATH_MAX];
    size_t used;
    char text[TEXT_SIZE];
};

atomic_bool cairn_is_profiling;
_Thread_local int cairn_span_queue;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_profile *profiles;
static cairn_profile *process_profile;

static void flush(cairn_profile *self) {
    cairn_muted muted = cairn_os_mute_write_signals();
    for (size_t done = 0; done < self->used && !self->error;) {
        ssize_t count = write(self->file, self->text + done, self->used - done);
        if (count > 0)
            done += (size_t)count;
        else if (count == 0 || errno != EINTR)
            self->error = count == 0 ? EIO : errno;
    }
    cairn_os_unmute(&muted);
    self->used = 0;
}

__attribute__((format(printf, 2, 3))) static void put(cairn_profile *self, const char *format,
                                                      ...) {
    if (self->used + LONGEST_EVENT > TEXT_SIZE)
        flush(self);
    va_list arguments;
    va_start(arguments, format);
    self->used += (size_t)vsnprintf(self->text + self->used, LONGEST_EVENT, format, arguments);
    va_end(arguments);
}

static void name_track(cairn_profile *self, int track, cairn_track kind, int number) {
    for (int i = self->tracks.count - 1; i >= 0; i--)
        if (*(const int *)self->tracks.items[i] == track)
            return;
    int *kept = malloc(sizeof *kept);
    if (kept)
        *kept = track;
    if (cairn_list_adopt(&self->tracks, kept) != CAIRN_OK)
        self->error = ENOMEM;
    put(self,
        ",\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%d,\"tid\":%d,"
        "\"args\":{\"name\":\"%s %d\"}}",
        self->process, track, track_names[kind], number);
}

/* Whatever JSON would need escaped or checked becomes a question mark. */
static void copy_plainly(char out[LONGEST_NAME], const char *name) {
    size_t length = strnlen(name, LONGEST_NAME - 1);
    for (size_t i = 0; i < length; i++) {
        bool is_plain = name[i] >= ' ' && name[i] <= '~' && name[i] != '"' && name[i] != '\\';
        out[i] = (char)(is_plain ? name[i] : '?');
    }
    out[length] = '\0';
}

void cairn_span_write(int64_t began, cairn_track kind, const char *name, uint64_t bytes) {
    static _Thread_local int thread;
    int64_t length = cairn_os_now_ns() - began;
    if (cairn_is_forked_child())
        return;
    thread = thread ? thread : gettid();
    int number = kind == CAIRN_TRACK_QUEUE ? cairn_span_queue : thread;
    int track = ((int)kind + 1) * THREAD_IDS + number;
    char plain[LONGEST_NAME];
    copy_plainly(plain, name);
    pthread_mutex_lock(&lock);
    for (cairn_profile *self = profiles; self; self = self->next) {
        int64_t time = began - self->start;
        if (time < 0 || self->error)
            continue;
        name_track(self, track, kind, number);
        put(self,
            ",\n{\"ph\":\"X\",\"cat\":\"%s\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d,"
            "\"ts\":%" PRId64 ".%03d,\"dur\":%" PRId64 ".%03d",
            track_names[kind], plain, self->process, track, time / 1000, (int)(time % 1000),
            length / 1000, (int)(length % 1000));
        if (bytes)
            put(self, ",\"args\":{\"bytes\":%" PRIu64 "}", bytes);
        put(self, "}");
    }
    pthread_mutex_unlock(&lock);
}

/* Gives CAIRN_BAD_STATE if another profile has the file. A pipe with no reader is not waited for.
 */
static cairn_status open_alone(const char *path, int *out) {
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (file >= 0 && flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        close(file);
        return CAIRN_FAIL(CAIRN_BAD_STATE, "another profile is writing %s", path);
    }
    if (file < 0 || (ftruncate(file, 0) != 0 && errno != EINVAL) || fcntl(file, F_SETFL, 0) != 0) {
        cairn_set_error("cannot write the trace %s: %s", path, strerror(errno));
        if (file >= 0)
            close(file);
        return CAIRN_SYSTEM_ERROR;
    }
    *out = file;
    return CAIRN_OK;
}

cairn_status cairn_profile_start(const char *path, cairn_profile **out) {
    CAIRN_REQUIRE_POINTER(path);
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_refuse_forked_child());
    cairn_watch_for_fork();
    cairn_profile *self = calloc(1, sizeof *self);
    cairn_status status = self ? open_alone(path, &self->file) : CAIRN_NO_HEAP("a profile");
    if (status != CAIRN_OK) {
        free(self);
        return status;
    }
    snprintf(self->path, sizeof self->path, "%s", path);
    self->process = getpid();
    put(self, "[{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"Cairn\"}}",
        self->process);
    pthread_mutex_lock(&lock);
    self->start = cairn_os_now_ns();
    self->next = profiles;
    *out = profiles = self;
    atomic_store(&cairn_is_profiling, true);
    pthread_mutex_unlock(&lock);
    return CAIRN_OK;
}

static bool take_off_list(const cairn_profile *profile) {
    pthread_mutex_lock(&lock);
    cairn_profile **link = &profiles;
    while (*link && *link != profile)
        link = &(*link)->next;
    bool was_open = *link != NULL;
    if (was_open)
        *link = profile->next;
    atomic_store(&cairn_is_profiling, profiles != NULL);
    pthread_mutex_unlock(&lock);
    return was_open;
}

cairn_status cairn_profile_stop(cairn_profile *profile) {
    CAIRN_TRY(cairn_refuse_forked_child());
    CAIRN_REQUIRE(profile && take_off_list(profile), "that is not an open profile");
    put(profile, "]\n");
    flush(profile);
    flock(profile->file, LOCK_UN); /* a forked child may still have the file open */
    int error = close(profile->file) != 0 && !profile->error ? errno : profile->error;
    if (error)
        cairn_set_error("cannot write the trace %s: %s", profile->path, strerror(error));
    cairn_list_clear(&profile->tracks, free);
    free(profile);
    return error ? CAIRN_SYSTEM_ERROR : CAIRN_OK;
}

/* The ranks of a job inherit one setting, so all but the first put their process id in the name. */
cairn_status cairn_start_process_profile(void) {
    char path[PATH_MAX];
    CAIRN_TRY(cairn_read_profile_path(path));
    if (!*path || process_profile)
        return CAIRN_OK;
    cairn_status status = cairn_profile_start(path, &process_profile);
    if (status == CAIRN_BAD_STATE) {
        char own[PATH_MAX + 32];
        const char *dot = strrchr(path, '.');
        const char *ending = dot && !strchr(dot, '/') ? dot : path + strlen(path);
        snprintf(own, sizeof own, "%.*s.%d%s", (int)(ending - path), path, getpid(), ending);
        status = cairn_profile_start(own, &process_profile);
    }
    return status == CAIRN_OK
               ? status
               : CAIRN_FAIL(CAIRN_BAD_SETTING, "CAIRN_TRACE: %s", cairn_last_error());
}

void cairn_stop_process_profile(void) {
    static atomic_bool has_said;
    if (process_profile && cairn_profile_stop(process_profile) != CAIRN_OK)
        cairn_warn_once(&has_said, "CAIRN_TRACE: %s", cairn_last_error());
    process_profile = NULL;
}
