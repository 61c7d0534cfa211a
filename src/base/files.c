#include "base/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool cairn_join_path(char out[PATH_MAX], const char *folder, const char *name) {
    errno = ENAMETOOLONG;
    return snprintf(out, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
}

static bool read_all(int file, size_t limit, cairn_bytes *out) {
    struct stat facts;
    if (fstat(file, &facts) != 0)
        return false;
    errno = EINVAL;
    if (!S_ISREG(facts.st_mode) || (size_t)facts.st_size > limit)
        return false;
    *out = (cairn_bytes){malloc((size_t)facts.st_size + 1), 0};
    while (out->data && out->size < (size_t)facts.st_size) {
        ssize_t got = read(file, out->data + out->size, (size_t)facts.st_size - out->size);
        if (got > 0)
            out->size += (size_t)got;
        else if (got == 0 || errno != EINTR)
            break;
    }
    return out->data != NULL;
}

bool cairn_read_file(const char *path, size_t limit, cairn_bytes *out) {
    /* Opening a pipe that has taken a file's place must not wait for a writer. */
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return false;
    bool done = read_all(file, limit, out);
    close(file);
    return done;
}

bool cairn_write_all(int file, cairn_bytes bytes) {
    for (size_t done = 0; done < bytes.size;) {
        ssize_t put = write(file, bytes.data + done, bytes.size - done);
        if (put < 0 && errno != EINTR)
            return false;
        done += put > 0 ? (size_t)put : 0;
    }
    return true;
}

bool cairn_write_file(const char *path, const cairn_bytes *parts, int count) {
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRWXU);
    if (file < 0)
        return false;
    bool done = true;
    for (int i = 0; done && i < count; i++)
        done = cairn_write_all(file, parts[i]);
    return close(file) == 0 && done;
}

bool cairn_make_folders(const char *path) {
    char part[PATH_MAX];
    for (size_t length = 1; length <= strlen(path) && length < PATH_MAX; length++) {
        if (path[length] != '/' && path[length] != '\0')
            continue;
        snprintf(part, sizeof part, "%.*s", (int)length, path);
        if (access(part, F_OK) != 0 && mkdir(part, S_IRWXU) != 0 && errno != EEXIST)
            return false;
    }
    return true;
}

bool cairn_make_unique_folder(char out[PATH_MAX], const char *parent, const char *prefix) {
    errno = ENAMETOOLONG;
    return snprintf(out, PATH_MAX, "%s/%sXXXXXX", parent, prefix) < PATH_MAX && mkdtemp(out);
}

const char *cairn_temporary_folder(void) {
    const char *chosen = getenv("TMPDIR");
    return chosen && *chosen == '/' ? chosen : "/tmp";
}

void cairn_remove_folder(const char *path) {
    DIR *folder = opendir(path);
    if (!folder)
        return;
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder))
        unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
    rmdir(path);
}
