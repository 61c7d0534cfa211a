/* An entry of the kernel cache is cut, lengthened or overwritten. What is then found must be what
 * was added. */
#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "cpu/jit/cache.h"
#include "input.h"

static cairn_jit_settings settings = {.cache_folder = "/tmp/cairn-fuzz-XXXXXX",
                                      .cache_size = SIZE_MAX};
static cairn_cache cache;

static void remove_cache(void) {
    cairn_cache_close(&cache, false);
    cairn_remove_folder(cache.folder);
    rmdir(settings.cache_folder);
}

static cairn_bytes take_bytes(input *in, int most) {
    size_t size = (size_t)below(in, most);
    cairn_bytes taken = {(char *)in->data, size < in->size ? size : in->size};
    in->data += taken.size;
    in->size -= taken.size;
    return taken;
}

static void find_entry(char path[PATH_MAX]) {
    bool found = false;
    DIR *folder = opendir(cache.folder);
    for (const struct dirent *entry = NULL; folder && (entry = readdir(folder)) != NULL;)
        found |=
            strstr(entry->d_name, ".kernels") && cairn_join_path(path, cache.folder, entry->d_name);
    require(found && closedir(folder) == 0, "the entry is on disk");
}

static bool damage(input *in, const char *path) {
    const int harms = below(in, 4);
    int file = open(path, O_WRONLY | O_CLOEXEC);
    for (int i = 0; i < harms; i++) {
        const off_t at = below(in, 160);
        const cairn_bytes bytes = take_bytes(in, 12);
        require(bytes.size == 0 ? ftruncate(file, at) == 0
                                : pwrite(file, bytes.data, bytes.size, at) > 0,
                "the entry can be damaged");
    }
    close(file);
    return harms > 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char path[PATH_MAX];
    if (!*cache.folder)
        require(mkdtemp(settings.cache_folder) && cairn_cache_open(&cache, &settings) &&
                    atexit(remove_cache) == 0,
                "there is a cache");
    input in = {data, size};
    const cairn_bytes key = take_bytes(&in, 48);
    const cairn_bytes object = take_bytes(&in, 96);
    cairn_bytes found;
    cairn_cache_add(&cache, key, object);
    find_entry(path);
    const bool is_damaged = damage(&in, path);
    if (cairn_cache_find(&cache, key, &found)) {
        require(found.size == object.size && memcmp(found.data, object.data, object.size) == 0,
                "what is found is what was added");
        free(found.data);
    } else {
        require(is_damaged, "a whole entry is found");
    }
    unlink(path);
    return 0;
}
