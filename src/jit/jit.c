#include "jit/jit.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"
#include "base/os.h"
#include "base/process.h"
#include "base/table.h"
#include "jit/cache.h"
#include "jit/toolchain.h"

enum {
    /* Starting and linking cost as much as two or three routines, so fewer share no compiler. */
    LEAST_BATCH = 12,
    /* Bounds one compiler's time and memory. */
    MOST_BATCH = 256,
    MAX_COMPILERS = 4
};

static pthread_mutex_t routines_lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_table routines_by_text;

/* Builds take turns, so that two threads never compile the same routine. */
static pthread_mutex_t build_lock = PTHREAD_MUTEX_INITIALIZER;
static int build_count;

typedef struct build {
    cairn_toolchain toolchain;
    cairn_cache cache;
    const char *flags, *prelude;
    cairn_list missing;
    int batch_count;
    bool has_compiled;
} build;

/* One shared object. It takes every batch_count-th routine, which shares the work out evenly. */
typedef struct batch {
    int number;
    cairn_bytes key; /* the source, and then all else that decides the code */
    size_t source_size;
    bool is_compiling;
    cairn_compilation compilation;
} batch;

static bool has_text(const void *routine, const void *text) {
    return strcmp(((const cairn_routine *)routine)->text, text) == 0;
}

static cairn_status find_or_add(const char *text, cairn_routine **out) {
    size_t size = strlen(text) + 1;
    uint64_t hash = cairn_hash_bytes(0, text, size);
    *out = cairn_table_find(&routines_by_text, hash, has_text, text);
    if (*out)
        return CAIRN_OK;
    cairn_routine *routine = calloc(1, sizeof *routine + size);
    if (!routine)
        return CAIRN_NO_HEAP("generated source");
    memcpy(routine->text, text, size);
    cairn_status status = cairn_table_put(&routines_by_text, hash, has_text, text, routine);
    if (status == CAIRN_OK)
        *out = routine;
    else
        free(routine);
    return status;
}

cairn_status cairn_jit_routine(const char *text, cairn_routine **out) {
    pthread_mutex_lock(&routines_lock);
    cairn_status status = find_or_add(text, out);
    pthread_mutex_unlock(&routines_lock);
    return status;
}

static cairn_status write_key(const build *self, batch *part) {
    FILE *text = open_memstream(&part->key.data, &part->key.size);
    if (!text)
        return CAIRN_NO_HEAP("generated source");
    fputs(self->prelude, text);
    for (int i = part->number; i < self->missing.count; i += self->batch_count)
        fprintf(text, "\nint routine_%d%s", i / self->batch_count,
                ((const cairn_routine *)self->missing.items[i])->text);
    part->source_size = (size_t)ftell(text);
    fprintf(text, "%s\n%s\n", self->toolchain.identity, self->flags);
    bool failed = ferror(text);
    return fclose(text) != 0 || failed ? CAIRN_NO_HEAP("generated source") : CAIRN_OK;
}

static cairn_status path_of(const build *self, const batch *part, const char *suffix,
                            char out[PATH_MAX]) {
    char name[32];
    snprintf(name, sizeof name, "%d%s", part->number, suffix);
    if (!cairn_join_path(out, self->cache.work, name))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "the cache folder's path is too long");
    return CAIRN_OK;
}

static cairn_status save(const char *path, cairn_bytes bytes) {
    if (!cairn_write_file(path, &bytes, 1))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot write \"%s\": %s", path, strerror(errno));
    return CAIRN_OK;
}

static cairn_status load(const build *self, const batch *part, const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot load %s", dlerror());
    for (int i = part->number; i < self->missing.count; i += self->batch_count) {
        char name[32];
        cairn_code code = NULL;
        snprintf(name, sizeof name, "routine_%d", i / self->batch_count);
        void *address = dlsym(library, name);
        if (!address)
            return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "the compiler left %s out", name);
        memcpy(&code, &address, sizeof code);
        atomic_store(&((cairn_routine *)self->missing.items[i])->code, code);
    }
    return CAIRN_OK;
}

/* A copy is loaded, so that whatever happens to the entry later cannot harm this process. */
static bool load_from_cache(const build *self, const batch *part) {
    char path[PATH_MAX];
    cairn_bytes object;
    if (!cairn_cache_find(&self->cache, part->key, &object))
        return false;
    bool loaded = path_of(self, part, "-cached.so", path) == CAIRN_OK &&
                  save(path, object) == CAIRN_OK && load(self, part, path) == CAIRN_OK;
    free(object.data);
    return loaded;
}

static cairn_status start(build *self, batch *part) {
    char source[PATH_MAX];
    char object[PATH_MAX];
    CAIRN_TRY(write_key(self, part));
    if (load_from_cache(self, part))
        return CAIRN_OK;
    CAIRN_TRY(path_of(self, part, ".c", source));
    CAIRN_TRY(path_of(self, part, ".so", object));
    CAIRN_TRY(save(source, (cairn_bytes){part->key.data, part->source_size}));
    CAIRN_TRY(
        cairn_compilation_start(&self->toolchain, self->flags, source, object, &part->compilation));
    part->is_compiling = true;
    return CAIRN_OK;
}

static cairn_status finish(build *self, const batch *part) {
    char path[PATH_MAX];
    cairn_bytes object;
    CAIRN_TRY(cairn_compilation_finish(&self->toolchain, part->compilation));
    CAIRN_TRY(path_of(self, part, ".so", path));
    CAIRN_TRY(load(self, part, path));
    cairn_count_one(CAIRN_COUNT_COMPILATIONS);
    self->has_compiled = true;
    if (cairn_read_file(path, CAIRN_MAX_OBJECT_BYTES, &object)) {
        cairn_cache_add(&self->cache, part->key, object);
        free(object.data);
    }
    return CAIRN_OK;
}

static cairn_status build_side_by_side(build *self, int first, int count) {
    batch parts[MAX_COMPILERS] = {0};
    cairn_status status = CAIRN_OK;
    for (int i = 0; i < count && status == CAIRN_OK; i++) {
        parts[i].number = first + i;
        status = start(self, &parts[i]);
    }
    for (int i = 0; i < count; i++) {
        cairn_status own = parts[i].is_compiling ? finish(self, &parts[i]) : CAIRN_OK;
        status = own == CAIRN_OK ? status : own;
        free(parts[i].key.data);
    }
    return status;
}

static cairn_status build_missing(build *self, const cairn_jit_settings *settings) {
    int width = (int)cairn_clamp(self->missing.count / LEAST_BATCH, 1,
                                 cairn_min(cairn_os_core_count(), MAX_COMPILERS));
    self->batch_count = (int)cairn_round_up(cairn_ceil_div(self->missing.count, MOST_BATCH), width);
    CAIRN_TRY(cairn_toolchain_find(settings->compiler, &self->toolchain));
    if (!cairn_cache_open(&self->cache, settings))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot make a folder to compile in: %s",
                          strerror(errno));
    cairn_status status = CAIRN_OK;
    for (int first = 0; first < self->batch_count && status == CAIRN_OK; first += width)
        status = build_side_by_side(self, first, width);
    cairn_cache_close(&self->cache, self->has_compiled);
    return status;
}

static cairn_status list_missing(const cairn_list *routines, cairn_list *missing) {
    build_count++;
    for (int i = 0; i < routines->count; i++) {
        cairn_routine *routine = routines->items[i];
        if (!atomic_load(&routine->code) && routine->batch != build_count)
            CAIRN_TRY(cairn_list_add(missing, routine));
        routine->batch = build_count;
    }
    return CAIRN_OK;
}

void cairn_jit_build(const cairn_jit_settings *settings, const char *flags, const char *prelude,
                     const cairn_list *routines) {
    static atomic_bool said;
    build self = {.flags = flags, .prelude = prelude};
    pthread_mutex_lock(&build_lock);
    cairn_status status = list_missing(routines, &self.missing);
    if (status == CAIRN_OK && self.missing.count > 0)
        status = build_missing(&self, settings);
    pthread_mutex_unlock(&build_lock);
    cairn_list_clear(&self.missing, NULL);
    if (status != CAIRN_OK)
        cairn_warn_once(&said,
                        "%s. Kernels will be interpreted, which is slower and gives the same "
                        "results; CAIRN_CC names the compiler to use",
                        cairn_last_error());
}
