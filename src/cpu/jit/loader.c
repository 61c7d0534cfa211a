#include "cpu/jit/loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux 6.3 and later may require this flag for executable memory. Older kernels reject it. */
#ifndef MFD_EXEC
#define MFD_EXEC 0x10U
#endif

/* dlopen gives the same library again for a path that it has seen, so each load has a new one. */
static uint64_t last_number;

/* A linker that was killed leaves part of a file, which would fault once it is mapped. The table of
 * sections comes last. */
static bool is_whole(cairn_bytes object) {
    ElfW(Ehdr) header;
    if (object.size < sizeof header)
        return false;
    memcpy(&header, object.data, sizeof header);
    return header.e_shoff <= object.size &&
           (size_t)header.e_shnum * header.e_shentsize <= object.size - header.e_shoff;
}

static cairn_status open_library(const char *path, void **out) {
    *out = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return *out ? CAIRN_OK : CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot load %s", dlerror());
}

static cairn_status load_from_folder(const char *folder, cairn_bytes object, void **out) {
    char name[32];
    char path[PATH_MAX];
    snprintf(name, sizeof name, "copy-%" PRIu64 ".so", ++last_number);
    if (!cairn_join_path(path, folder, name) || !cairn_write_file(path, &object, 1))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot write in \"%s\": %s", folder,
                          strerror(errno));
    return open_library(path, out);
}

/* File descriptors are reused, so the path is made unique by spelling the load's number in binary,
 * as "./" and ".//". */
static bool load_from_memory(cairn_bytes object, void **out) {
    int file = memfd_create("cairn-kernels", MFD_CLOEXEC | MFD_EXEC);
    if (file < 0)
        file = memfd_create("cairn-kernels", MFD_CLOEXEC);
    if (file < 0)
        return false;
    char path[256];
    int length = snprintf(path, sizeof path, "/proc/self/fd/");
    for (uint64_t bits = ++last_number; bits; bits >>= 1)
        length += snprintf(path + length, sizeof path - (size_t)length, bits & 1 ? "./" : ".//");
    snprintf(path + length, sizeof path - (size_t)length, "%d", file);
    bool loaded = cairn_write_all(file, object) && open_library(path, out) == CAIRN_OK;
    close(file);
    return loaded;
}

static bool load_from_temporary_folder(cairn_bytes object, void **out) {
    char folder[PATH_MAX];
    if (!cairn_make_unique_folder(folder, cairn_temporary_folder(), "cairn-load-"))
        return false;
    bool loaded = load_from_folder(folder, object, out) == CAIRN_OK;
    cairn_remove_folder(folder);
    return loaded;
}

cairn_status cairn_load_object(const char *folder, cairn_bytes object, void **out) {
    char cause[CAIRN_MESSAGE_SIZE];
    if (!is_whole(object))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot load a shared object that is cut short");
    if (load_from_folder(folder, object, out) == CAIRN_OK)
        return CAIRN_OK;
    snprintf(cause, sizeof cause, "%s", cairn_last_error());
    return load_from_memory(object, out) || load_from_temporary_folder(object, out)
               ? CAIRN_OK
               : CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "%s", cause);
}
