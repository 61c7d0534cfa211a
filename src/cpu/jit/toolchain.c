#include "cpu/jit/toolchain.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/affinity.h"
#include "base/os.h"

/* A batch takes seconds, and a machine under heavy load may need many times that. */
enum { TIMEOUT_SECONDS = 120, POLL_MS = 20, MAX_ARGUMENTS = 48, FLAGS_SIZE = 1024 };

static bool identify(const char *path, cairn_toolchain *out) {
    char resolved[PATH_MAX];
    struct stat facts;
    if (access(path, X_OK) != 0 || !realpath(path, resolved) || stat(resolved, &facts) != 0 ||
        !S_ISREG(facts.st_mode))
        return false;
    /* Run it by the name that was found, as wrappers such as ccache depend on that name. */
    snprintf(out->path, sizeof out->path, "%s", path);
    snprintf(out->identity, sizeof out->identity, "%s %lld %lld", resolved,
             (long long)facts.st_size, (long long)facts.st_mtime);
    return true;
}

cairn_status cairn_toolchain_find(const char *name, cairn_toolchain *out) {
    bool is_path = strchr(name, '/') != NULL;
    if (is_path && identify(name, out))
        return CAIRN_OK;
    const char *rest = getenv("PATH");
    for (rest = rest ? rest : "/usr/bin:/bin"; !is_path && *rest; rest += *rest == ':') {
        char path[PATH_MAX];
        int length = (int)strcspn(rest, ":");
        if (length > 0 && snprintf(path, sizeof path, "%.*s/%s", length, rest, name) < PATH_MAX &&
            identify(path, out))
            return CAIRN_OK;
        rest += length;
    }
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "there is no C compiler named \"%s\"", name);
}

/* The compiler gets a process group, so that its own children can be killed with it. It does not
 * inherit an ignored SIGCHLD, with which it could not wait for them, nor OpenMP's binding to one
 * core. */
static int spawn(char *const *arguments, int output, pid_t *process) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    cairn_unbound unbound;
    sigset_t none;
    sigset_t child_ended;
    sigemptyset(&none);
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &child_ended);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);
    int error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    if (!error)
        error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    cairn_affinity_unbind(&unbound);
    if (!error)
        error = posix_spawn(process, arguments[0], &actions, &attributes, arguments, environ);
    cairn_affinity_rebind(&unbound);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

cairn_status cairn_toolchain_start(const cairn_toolchain *toolchain, const char *flags,
                                   const char *source, const char *object,
                                   cairn_compiler_process *out) {
    char words[FLAGS_SIZE];
    const char *arguments[MAX_ARGUMENTS] = {toolchain->path, "-shared", "-fPIC", "-pipe", "-o",
                                            object,          source,    "-lm"};
    int count = 8;
    char *rest = NULL;
    snprintf(words, sizeof words, "%s", flags);
    for (const char *word = strtok_r(words, " ", &rest); word && count < MAX_ARGUMENTS - 1;
         word = strtok_r(NULL, " ", &rest))
        arguments[count++] = word;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot make a pipe: %s", strerror(errno));
    int error = spawn((char *const *)arguments, ends[1], &out->process);
    close(ends[1]);
    out->output = ends[0];
    if (!error)
        return CAIRN_OK;
    close(ends[0]);
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot run \"%s\": %s", toolchain->path,
                      strerror(error));
}

/* Waits a moment for output, and keeps what fits. False once the pipe has closed. */
static bool read_some(int output, char *text, size_t size) {
    char buffer[4096];
    struct pollfd watched = {output, POLLIN, 0};
    if (poll(&watched, 1, POLL_MS) <= 0)
        return true;
    ssize_t got = read(output, buffer, sizeof buffer);
    size_t used = strlen(text);
    if (got > 0)
        snprintf(text + used, size - used, "%.*s", (int)got, buffer);
    return got != 0;
}

cairn_status cairn_toolchain_finish(const cairn_toolchain *toolchain,
                                    cairn_compiler_process compiler, const char *object) {
    char text[240] = "";
    int64_t deadline = cairn_os_now_ns() + TIMEOUT_SECONDS * INT64_C(1000000000);
    int state = 0;
    bool ended = false;
    while (!ended && cairn_os_now_ns() < deadline) {
        if (!read_some(compiler.output, text, sizeof text))
            poll(NULL, 0, 1);
        pid_t reaped = waitpid(compiler.process, &state, WNOHANG);
        ended = reaped > 0 || (reaped < 0 && errno != EINTR);
        /* A host that ignores SIGCHLD or reaps every child leaves no exit status, so success means
         * that the object file exists. */
        if (ended && reaped < 0)
            state = access(object, F_OK);
    }
    close(compiler.output);
    if (!ended) {
        kill(-compiler.process, SIGKILL);
        waitpid(compiler.process, &state, 0);
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "\"%s\" did not finish in %d s", toolchain->path,
                          TIMEOUT_SECONDS);
    }
    if (state == 0)
        return CAIRN_OK;
    return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "\"%s\" failed%s%.*s", toolchain->path, *text ? ": " : "",
                      (int)strcspn(text, "\n"), text);
}
