#include "cpu/jit/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/list.h"
#include "base/process.h"
#include "base/table.h"

#define WORK_PREFIX "cairn-build-"
#define ENTRY_SUFFIX ".kernels"

/* A work folder this old belongs to a process that died. */
enum { ABANDONED_SECONDS = 24 * 60 * 60, NAME_SIZE = 32 };

/* The disk space that even the smallest file takes. */
enum { DISK_BLOCK = 4096 };

typedef struct entry {
    struct timespec used;
    size_t size;
    char name[NAME_SIZE];
} entry;

/* The cache holds code, so nobody else may be able to write to it. */
static bool open_private_folder(char out[PATH_MAX], const char *parent) {
    char name[NAME_SIZE];
    char path[PATH_MAX];
    struct stat facts;
    snprintf(name, sizeof name, "kernels-%u", (unsigned)geteuid());
    errno = ENOENT;
    if (!*parent || !cairn_join_path(path, parent, name) || !cairn_make_folders(path) ||
        lstat(path, &facts) != 0)
        return false;
    errno = EPERM;
    return S_ISDIR(facts.st_mode) && facts.st_uid == geteuid() &&
           !(facts.st_mode & (S_IWGRP | S_IWOTH)) && realpath(path, out);
}

bool cairn_cache_open(cairn_cache *cache, const cairn_jit_settings *settings) {
    cache->settings = settings;
    cache->write_error = 0;
    if (!open_private_folder(cache->folder, settings->cache_folder))
        cache->folder[0] = '\0';
    else if (cairn_make_unique_folder(cache->work, cache->folder, WORK_PREFIX))
        return true;
    cache->write_error = errno;
    return cairn_make_unique_folder(cache->work, cairn_temporary_folder(), WORK_PREFIX);
}

static bool entry_path(char out[PATH_MAX], const char *folder, cairn_bytes key) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%016" PRIx64 ENTRY_SUFFIX,
             cairn_hash_bytes(0, key.data, key.size));
    return *folder && cairn_join_path(out, folder, name);
}

/* It starts from 1, or the zeros that a crash can leave in a file would be their own checksum. */
static uint64_t checksum_of(cairn_bytes object) {
    return cairn_hash_bytes(1, object.data, object.size);
}

static bool holds(cairn_bytes file, cairn_bytes key, cairn_bytes *object) {
    uint64_t checksum = 0;
    if (file.size < key.size + sizeof checksum)
        return false;
    *object = (cairn_bytes){file.data, file.size - key.size - sizeof checksum};
    memcpy(&checksum, file.data + file.size - sizeof checksum, sizeof checksum);
    return memcmp(file.data + object->size, key.data, key.size) == 0 &&
           checksum == checksum_of(*object);
}

bool cairn_cache_find(const cairn_cache *cache, cairn_bytes key, cairn_bytes *object) {
    static atomic_bool said;
    char path[PATH_MAX];
    cairn_bytes file;
    if (!entry_path(path, cache->folder, key) ||
        !cairn_read_file(path, CAIRN_MAX_OBJECT_BYTES, &file))
        return false;
    if (holds(file, key, object)) {
        utimensat(AT_FDCWD, path, NULL, 0);
        return true;
    }
    cairn_warn_once(&said, "the kernel cache entry \"%s\" is damaged, and is being rebuilt", path);
    unlink(path);
    free(file.data);
    return false;
}

static bool publish(const cairn_cache *cache, cairn_bytes key, cairn_bytes object) {
    char draft[PATH_MAX];
    char path[PATH_MAX];
    uint64_t checksum = checksum_of(object);
    const cairn_bytes parts[] = {object, key, {(char *)&checksum, sizeof checksum}};
    return entry_path(path, cache->folder, key) && entry_path(draft, cache->work, key) &&
           cairn_write_file(draft, parts, 3) && rename(draft, path) == 0;
}

bool cairn_cache_add(const cairn_cache *cache, cairn_bytes key, cairn_bytes object) {
    static atomic_bool said;
    if (!cache->write_error)
        return publish(cache, key, object);
    cairn_warn_once(&said,
                    "cannot keep kernels in \"%s\" (%s), so each process compiles its own; set "
                    "CAIRN_CACHE_DIR to a folder of yours",
                    cache->settings->cache_folder, strerror(cache->write_error));
    return false;
}

static int newest_first(const void *a, const void *b) {
    struct timespec x = (*(const entry *const *)a)->used;
    struct timespec y = (*(const entry *const *)b)->used;
    if (x.tv_sec != y.tv_sec)
        return x.tv_sec < y.tv_sec ? 1 : -1;
    return (x.tv_nsec < y.tv_nsec) - (x.tv_nsec > y.tv_nsec);
}

static void look_at(const char *folder, const char *name, cairn_list *entries) {
    char path[PATH_MAX];
    struct stat facts;
    if (strlen(name) >= NAME_SIZE || !cairn_join_path(path, folder, name) ||
        lstat(path, &facts) != 0)
        return;
    if (S_ISDIR(facts.st_mode) && strncmp(name, WORK_PREFIX, strlen(WORK_PREFIX)) == 0 &&
        time(NULL) - facts.st_mtime > ABANDONED_SECONDS)
        cairn_remove_folder(path);
    entry *found = strstr(name, ENTRY_SUFFIX) ? malloc(sizeof *found) : NULL;
    if (found) {
        *found =
            (entry){.used = facts.st_mtim, .size = (size_t)cairn_max(facts.st_size, DISK_BLOCK)};
        snprintf(found->name, sizeof found->name, "%.*s", NAME_SIZE - 1, name);
        cairn_list_adopt(entries, found);
    }
}

static void trim(const cairn_cache *cache) {
    cairn_list entries = {0};
    DIR *folder = opendir(cache->folder);
    if (!folder)
        return;
    for (const struct dirent *file = readdir(folder); file; file = readdir(folder))
        look_at(cache->folder, file->d_name, &entries);
    if (entries.count > 0)
        qsort(entries.items, (size_t)entries.count, sizeof(void *), newest_first);
    size_t total = 0;
    for (int i = 0; i < entries.count; i++) {
        const entry *kept = entries.items[i];
        total += kept->size;
        if (total > cache->settings->cache_size)
            unlinkat(dirfd(folder), kept->name, 0);
    }
    closedir(folder);
    cairn_list_clear(&entries, free);
}

void cairn_cache_close(const cairn_cache *cache, bool has_grown) {
    cairn_remove_folder(cache->work);
    if (has_grown && !cache->write_error)
        trim(cache);
}
