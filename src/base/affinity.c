#include "base/affinity.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/list.h"

/* The queries of one OpenMP runtime. A place is a set of cores that it may bind a thread to. */
typedef struct openmp {
    int (*num_procs)(void); /* how many cores the process had when the runtime started */
    int (*num_places)(void);
    int (*place_num_procs)(int place);
    void (*place_proc_ids)(int place, int *ids);
} openmp;

static _Thread_local bool is_own_thread;
static _Thread_local bool may_get_bound;
static _Thread_local cairn_cores own_cores;

static bool get_cores(cairn_cores *out) {
    *out = (cairn_cores){0};
    return sched_getaffinity(0, sizeof *out, out->sets) == 0;
}

static bool set_cores(const cairn_cores *cores) {
    return sched_setaffinity(0, sizeof *cores, cores->sets) == 0;
}

static int count_of(const cairn_cores *cores) {
    return CPU_COUNT_S(sizeof *cores, cores->sets);
}

static bool are_same(const cairn_cores *a, const cairn_cores *b) {
    return CPU_EQUAL_S(sizeof *a, a->sets, b->sets);
}

static bool is_main_thread(void) {
    return syscall(SYS_gettid) == getpid();
}

static bool is_binding_asked_for(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
           getenv("KMP_AFFINITY");
}

static cairn_cores cores_of_place(const openmp *runtime, int place) {
    cairn_cores cores = {0};
    int count = runtime->place_num_procs(place);
    int *ids = count > 0 ? calloc((size_t)count, sizeof *ids) : NULL;
    if (ids)
        runtime->place_proc_ids(place, ids);
    for (int i = 0; ids && i < count; i++)
        CPU_SET_S((size_t)ids[i], sizeof cores, cores.sets);
    free(ids);
    return cores;
}

/* Whether the runtime, and not the program, gave this thread its cores. The main thread gets the
 * first place, unless KMP_AFFINITY has an offset. */
static bool has_bound(const openmp *runtime, const cairn_cores *current) {
    int places = runtime->num_places();
    if (is_main_thread() && !getenv("KMP_AFFINITY"))
        places = (int)cairn_min(places, 1);
    for (int place = 0; place < places; place++) {
        cairn_cores cores = cores_of_place(runtime, place);
        if (are_same(&cores, current))
            return true;
    }
    return false;
}

/* The runtime says only how many cores there were. If that is all that the cpuset allows, those are
 * the ones. Otherwise `taskset` has chosen some, and the places lie among them. */
static cairn_cores cores_before_binding(const openmp *runtime, const cairn_cores *current) {
    cairn_cores cores;
    int had = runtime->num_procs();
    memset(&cores, 0xff, sizeof cores);
    bool had_all = set_cores(&cores) && get_cores(&cores) && count_of(&cores) <= had;
    set_cores(current);
    if (had_all)
        return cores;
    cores = *current;
    for (int place = 0; place < runtime->num_places() && count_of(&cores) < had; place++) {
        cairn_cores more = cores_of_place(runtime, place);
        CPU_OR_S(sizeof cores, cores.sets, cores.sets, more.sets);
    }
    return cores;
}

static bool find_queries(void *library, openmp *out) {
    const struct {
        const char *name;
        void *place;
    } queries[] = {{"omp_get_num_procs", &out->num_procs},
                   {"omp_get_num_places", &out->num_places},
                   {"omp_get_place_num_procs", &out->place_num_procs},
                   {"omp_get_place_proc_ids", &out->place_proc_ids}};
    for (int i = 0; i < CAIRN_LENGTH(queries); i++) {
        void *found = dlsym(library, queries[i].name);
        if (!found)
            return false;
        memcpy(queries[i].place, &found, sizeof found);
    }
    return true;
}

static int note_runtime(struct dl_phdr_info *library, size_t size, void *paths) {
    (void)size;
    const char *path = library->dlpi_name;
    if (path && (strstr(path, "/libgomp") || strstr(path, "/libomp") || strstr(path, "/libiomp")))
        cairn_list_adopt(paths, strdup(path));
    return 0;
}

/* Python packages bring runtimes of their own, and only the first to start saw all of the cores. */
static cairn_cores unbound_cores(const cairn_cores *current) {
    cairn_cores widest = *current;
    cairn_list paths = {0};
    dl_iterate_phdr(note_runtime, &paths);
    for (int i = 0; i < paths.count; i++) {
        openmp runtime;
        void *library = dlopen(paths.items[i], RTLD_LAZY | RTLD_NOLOAD);
        if (library && find_queries(library, &runtime) && has_bound(&runtime, current)) {
            cairn_cores cores = cores_before_binding(&runtime, current);
            widest = count_of(&cores) > count_of(&widest) ? cores : widest;
        }
        if (library)
            dlclose(library);
    }
    cairn_list_clear(&paths, free);
    return widest;
}

void cairn_affinity_unbind(cairn_unbound *out) {
    cairn_cores now;
    out->openmp_binds = is_own_thread ? may_get_bound : is_binding_asked_for();
    out->was_bound = false;
    if (is_own_thread || !out->openmp_binds || !get_cores(&out->before))
        return;
    cairn_cores cores = unbound_cores(&out->before);
    /* LLVM's runtime binds a thread at its first query. The main one would be bound in any case. */
    if (!get_cores(&now) || (are_same(&cores, &now) && are_same(&now, &out->before)))
        return;
    if (is_main_thread())
        out->before = now;
    out->was_bound = set_cores(&cores);
}

void cairn_affinity_rebind(const cairn_unbound *unbound) {
    if (unbound->was_bound)
        set_cores(&unbound->before);
}

int cairn_affinity_core_count(void) {
    cairn_unbound unbound;
    cairn_cores cores;
    cairn_affinity_unbind(&unbound);
    get_cores(&cores);
    cairn_affinity_rebind(&unbound);
    return count_of(&cores);
}

void cairn_affinity_adopt_thread(bool openmp_binds) {
    is_own_thread = true;
    may_get_bound = openmp_binds && get_cores(&own_cores);
}

void cairn_affinity_after_host_code(void) {
    cairn_cores now;
    if (may_get_bound && get_cores(&now) && !are_same(&now, &own_cores))
        set_cores(&own_cores);
}
