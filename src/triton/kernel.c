/* Loads, builds and runs Triton's kernels. */
#include <pthread.h>
#include <string.h>

#include "cpu/generate.h"
#include "stream/startup.h"
#include "triton/emit/emit.h"
#include "triton/run/services.h"
#include "triton/translate.h"

typedef int (*generated_code)(tt_frame *frame);

_Static_assert(sizeof(tt_bounds) == sizeof(cairn_byte_range), "generated code reads the ranges");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cairn_table kernels_by_text;

/* As they were at the latest build. A routine that needs its code for overlapping operands must not
 * read the environment, which its host may be changing. */
static cairn_jit_settings latest_settings;

static cairn_status build(const cairn_jit_settings *settings, const cairn_list *routines) {
    cairn_status status = *settings->compiler
                              ? cairn_cpu_build(settings, "", cairn_triton_prelude, routines)
                              : CAIRN_FAIL(CAIRN_SYSTEM_ERROR, "it is turned off");
    if (status != CAIRN_OK)
        return CAIRN_FAIL(status, "Triton kernels need a C compiler, which CAIRN_CC names: %s",
                          cairn_last_error());
    return CAIRN_OK;
}

static cairn_status build_late(cairn_routine *routine) {
    pthread_mutex_lock(&lock);
    const cairn_jit_settings settings = latest_settings;
    pthread_mutex_unlock(&lock);
    return build(&settings, &(cairn_list){1, 1, (void *[]){routine}});
}

static const char *run_program(const cairn_instance *instance) {
    tt_kernel *kernel = instance->context;
    cairn_routine *routine = kernel->routines[instance->operands_overlap];
    if (!atomic_load(&routine->code) && build_late(routine) != CAIRN_OK)
        return cairn_last_error();
    tt_run run = {.frame = {instance->index, instance->grid, (const tt_bounds *)instance->ranges,
                            instance->scalars, instance->scratch, &cairn_tt_services},
                  .instance = instance,
                  .kernel = kernel->outside.routine.name,
                  .sites = kernel->sites,
                  .has_warned = &kernel->has_warned};
    const int failure = ((generated_code)atomic_load(&routine->code))(&run.frame);
    return failure ? cairn_tt_explain(&run, failure - 1) : NULL;
}

static bool has_text(const void *kernel, const void *ttir) {
    return strcmp(((const tt_kernel *)kernel)->ttir, ttir) == 0;
}

static cairn_status find_or_translate(const char *ttir, const cairn_triton_kernel **out) {
    const uint64_t hash = cairn_hash_bytes(0, ttir, strlen(ttir));
    tt_kernel *kernel = cairn_table_find(&kernels_by_text, hash, has_text, ttir);
    if (!kernel) {
        CAIRN_TRY(cairn_tt_translate(ttir, &kernel));
        kernel->outside.routine.function = run_program;
        cairn_status status = cairn_table_put(&kernels_by_text, hash, has_text, ttir, kernel);
        if (status != CAIRN_OK) {
            cairn_tt_free_kernel(kernel);
            return status;
        }
    }
    *out = &kernel->outside;
    return CAIRN_OK;
}

cairn_status cairn_triton_load(const char *ttir, const cairn_triton_kernel **out) {
    CAIRN_REQUIRE_POINTER(ttir);
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_runtime_start());
    pthread_mutex_lock(&lock);
    cairn_status status = find_or_translate(ttir, out);
    pthread_mutex_unlock(&lock);
    return status;
}

cairn_status cairn_triton_build(const cairn_triton_kernel *const *kernels, int count) {
    CAIRN_TRY(cairn_runtime_start());
    cairn_jit_settings settings;
    CAIRN_TRY(cairn_jit_settings_read(&settings));
    cairn_list routines = {0};
    cairn_status status = CAIRN_OK;
    for (int i = 0; i < count && status == CAIRN_OK; i++) {
        cairn_routine *routine = ((const tt_kernel *)kernels[i])->routines[0];
        if (!atomic_load(&routine->code))
            status = cairn_list_add(&routines, routine);
    }
    if (status == CAIRN_OK && routines.count > 0)
        status = build(&settings, &routines);
    cairn_list_clear(&routines, NULL);
    pthread_mutex_lock(&lock);
    if (status == CAIRN_OK && *settings.compiler)
        latest_settings = settings;
    pthread_mutex_unlock(&lock);
    return status;
}
