#include "cpu/jit/jit.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"
#include "base/os.h"
#include "base/process.h"
#include "base/table.h"
#include "cpu/jit/bundle.h"
#include "cpu/jit/loader.h"
#include "cpu/jit/toolchain.h"

enum {
    /* Starting a compiler and linking cost as much as compiling a quarter of so many bytes, so a
     * smaller batch is not worth a process of its own. */
    LEAST_BATCH_BYTES = 12000,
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
    cairn_bytes context; /* everything but the routines' texts that affects the code */
    cairn_list missing;
    int batch_count;
    bool has_compiled;
} build;

/* One shared object. It takes every batch_count-th routine, which shares the work out evenly. */
typedef struct batch {
    int number;
    cairn_bytes texts; /* as in a bundle */
    bool is_compiling;
    cairn_compiler_process compiler;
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

static cairn_status close_text(FILE *text) {
    bool failed = !text || ferror(text);
    return (text && fclose(text) != 0) || failed ? CAIRN_NO_HEAP("generated source") : CAIRN_OK;
}

static cairn_status write_context(build *self) {
    FILE *text = open_memstream(&self->context.data, &self->context.size);
    if (text)
        fprintf(text, "%s\n%s\n%s\n", self->prelude, self->toolchain.identity, self->flags);
    return close_text(text);
}

/* Gathers the batch's texts, and writes them out as C. The caller frees the source's data. */
static cairn_status write_source(const build *self, batch *part, cairn_bytes *source) {
    FILE *texts = open_memstream(&part->texts.data, &part->texts.size);
    FILE *code = open_memstream(&source->data, &source->size);
    if (code)
        fputs(self->prelude, code);
    for (int i = part->number; texts && code && i < self->missing.count; i += self->batch_count) {
        const cairn_routine *routine = self->missing.items[i];
        fwrite(routine->text, 1, strlen(routine->text) + 1, texts);
        fprintf(code, "\nint routine_%d%s", i / self->batch_count, routine->text);
    }
    cairn_status status = close_text(texts);
    return close_text(code) == CAIRN_OK ? status : CAIRN_OUT_OF_MEMORY;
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

/* Every routine of the bundle gets its code, needed now or not, so no bundle is loaded twice. */
static cairn_status load(const build *self, cairn_bundle bundle) {
    void *library = NULL;
    const char *text = bundle.texts.data;
    CAIRN_TRY(cairn_load_object(self->cache.work, bundle.object, &library));
    for (int i = 0; text < bundle.texts.data + bundle.texts.size; i++, text += strlen(text) + 1) {
        char name[32];
        cairn_code code = NULL;
        cairn_routine *routine = NULL;
        snprintf(name, sizeof name, "routine_%d", i);
        void *address = dlsym(library, name);
        if (!address)
            return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "the compiler left %s out", name);
        memcpy(&code, &address, sizeof code);
        CAIRN_TRY(cairn_jit_routine(text, &routine));
        if (!atomic_load(&routine->code))
            atomic_store(&routine->code, code);
    }
    return CAIRN_OK;
}

/* Leaves in the list only those that are still missing. */
static void load_from_cache(build *self) {
    cairn_routine **missing = (cairn_routine **)self->missing.items;
    for (int i = 0; i < self->missing.count; i++) {
        cairn_bundle bundle;
        if (!atomic_load(&missing[i]->code) &&
            cairn_bundle_find(&self->cache, self->context, missing[i]->text, &bundle)) {
            load(self, bundle);
            free(bundle.object.data);
        }
    }
    for (int i = 0; i < self->missing.count; i++)
        if (atomic_load(&missing[i]->code))
            missing[i] = NULL;
    cairn_list_compact(&self->missing);
}

static cairn_status start(build *self, batch *part) {
    char source[PATH_MAX];
    char object[PATH_MAX];
    cairn_bytes code = {0};
    CAIRN_TRY(path_of(self, part, ".c", source));
    CAIRN_TRY(path_of(self, part, ".so", object));
    cairn_status status = write_source(self, part, &code);
    if (status == CAIRN_OK)
        status = save(source, code);
    free(code.data);
    CAIRN_TRY(status);
    CAIRN_TRY(
        cairn_toolchain_start(&self->toolchain, self->flags, source, object, &part->compiler));
    part->is_compiling = true;
    return CAIRN_OK;
}

static cairn_status finish(build *self, const batch *part) {
    char path[PATH_MAX];
    cairn_bundle bundle = {.texts = part->texts};
    path_of(self, part, ".so", path);
    CAIRN_TRY(cairn_toolchain_finish(&self->toolchain, part->compiler, path));
    if (!cairn_read_file(path, CAIRN_MAX_OBJECT_BYTES, &bundle.object))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot load %s: %s", path, strerror(errno));
    cairn_status status = load(self, bundle);
    if (status == CAIRN_OK) {
        cairn_count_one(CAIRN_COUNT_COMPILATIONS);
        self->has_compiled = true;
        cairn_bundle_add(&self->cache, self->context, bundle);
    }
    free(bundle.object.data);
    return status;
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
        free(parts[i].texts.data);
    }
    return status;
}

static cairn_status compile_missing(build *self) {
    int64_t bytes = 0;
    for (int i = 0; i < self->missing.count; i++)
        bytes += (int64_t)strlen(((const cairn_routine *)self->missing.items[i])->text);
    int width = (int)cairn_clamp(cairn_min(bytes / LEAST_BATCH_BYTES, self->missing.count), 1,
                                 cairn_min(cairn_os_core_count(), MAX_COMPILERS));
    self->batch_count = (int)cairn_round_up(cairn_ceil_div(self->missing.count, MOST_BATCH), width);
    for (int first = 0; first < self->batch_count; first += width)
        CAIRN_TRY(build_side_by_side(self, first, width));
    return CAIRN_OK;
}

static cairn_status build_missing(build *self, const cairn_jit_settings *settings) {
    CAIRN_TRY(cairn_toolchain_find(settings->compiler, &self->toolchain));
    CAIRN_TRY(write_context(self));
    if (!cairn_cache_open(&self->cache, settings))
        return CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "cannot make a folder to compile in: %s",
                          strerror(errno));
    load_from_cache(self);
    cairn_status status = self->missing.count > 0 ? compile_missing(self) : CAIRN_OK;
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

cairn_status cairn_jit_build(const cairn_jit_settings *settings, const char *flags,
                             const char *prelude, const cairn_list *routines) {
    build self = {.flags = flags, .prelude = prelude};
    pthread_mutex_lock(&build_lock);
    cairn_status status = list_missing(routines, &self.missing);
    if (status == CAIRN_OK && self.missing.count > 0)
        status = build_missing(&self, settings);
    pthread_mutex_unlock(&build_lock);
    cairn_list_clear(&self.missing, NULL);
    free(self.context.data);
    return status;
}
