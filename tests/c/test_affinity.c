/* OpenMP's binding, with whichever of the GNU and LLVM runtimes the machine has. Each case loads
 * one in a child process. */
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os.h"
#include "base/settings.h"
#include "support.h"

enum { SKIPPED = 77 };

static const char gnu[] = "libgomp.so.1", llvm[] = "libomp.so.5";

static cpu_set_t all, last_alone;
static char first_core[16], first_place[16];

static struct {
    const char *runtime, *variable, *value;
    const cpu_set_t *before, *after; /* what the program asks for, around loading the runtime */
} asked;

static void (*run_parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);

static void do_nothing(void *unused) {
    (void)unused;
}

static cpu_set_t cores_now(void) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    return cores;
}

static const char *look_and_use_openmp(const cairn_operand *operands, int count, void *cores) {
    (void)operands, (void)count;
    *(cpu_set_t *)cores = cores_now();
    run_parallel(do_nothing, NULL, 1, 0);
    return NULL;
}

static int run_bound(void) {
    unsetenv("CAIRN_NUM_THREADS");
    sched_setaffinity(0, sizeof all, asked.before ? asked.before : &all);
    const int expected_threads = asked.after ? 1 : cairn_os_core_count();
    const cpu_set_t expected = asked.after ? *asked.after : cores_now();
    setenv(asked.variable, asked.value, 1);
    void *library = dlopen(asked.runtime, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return SKIPPED;
    memcpy(&run_parallel, &(void *){dlsym(library, "GOMP_parallel")}, sizeof run_parallel);
    run_parallel(do_nothing, NULL, 2, 0);
    if (asked.after)
        sched_setaffinity(0, sizeof all, asked.after);
    const cpu_set_t bound = cores_now();
    if (CPU_COUNT(&bound) > 1)
        return SKIPPED; /* the first place has several cores */
    cairn_settings settings;
    cpu_set_t seen[2];
    gate held;
    start_test(NULL);
    OK(cairn_settings_read(&settings));
    for (int i = 0; i < 2; i++)
        OK(cairn_host_call(stream, "look", NULL, 0, look_and_use_openmp, &seen[i]));
    gate_close(&held, stream); /* unlike a wait, this leaves them to the queue's thread */
    gate_open(&held);
    OK(cairn_synchronize());
    const cpu_set_t left = cores_now();
    return (settings.threads != expected_threads) | !CPU_EQUAL(&seen[0], &expected) << 1 |
           !CPU_EQUAL(&seen[1], &expected) << 2 | !CPU_EQUAL(&left, &bound) << 3;
}

static void try_bindings(const char *runtime, const cpu_set_t *before, const cpu_set_t *after) {
    const char *const bindings[][2] = {{"OMP_PROC_BIND", "true"},
                                       {"OMP_PLACES", "threads"},
                                       {"KMP_AFFINITY", "granularity=fine,compact"},
                                       {"OMP_PLACES", first_place},
                                       {"GOMP_CPU_AFFINITY", first_core}};
    int tried = 0;
    for (int i = 0; i < (before ? 3 : CAIRN_LENGTH(bindings)) && CPU_COUNT(&all) > 1; i++) {
        asked.runtime = runtime;
        asked.variable = bindings[i][0];
        asked.value = bindings[i][1];
        asked.before = before;
        asked.after = after;
        int code = exit_code_of(run_bound);
        if (code != 0 && code != SKIPPED)
            fail_msg("%s with %s=%s gave %d", runtime, asked.variable, asked.value, code);
        tried += code == 0;
    }
    if (tried == 0)
        skip();
}

TEST(gnus_binding_confines_only_the_programs_thread) {
    try_bindings(gnu, NULL, NULL);
}

TEST(llvms_binding_confines_only_the_programs_thread) {
    try_bindings(llvm, NULL, NULL);
}

TEST(taskset_still_holds) {
    try_bindings(gnu, &last_alone, NULL);
    try_bindings(llvm, &last_alone, NULL);
}

TEST(so_do_cores_that_the_program_chooses_later) {
    try_bindings(gnu, NULL, &last_alone);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gnus_binding_confines_only_the_programs_thread),
        cmocka_unit_test(llvms_binding_confines_only_the_programs_thread),
        cmocka_unit_test(taskset_still_holds),
        cmocka_unit_test(so_do_cores_that_the_program_chooses_later)};
    all = cores_now();
    for (int core = CPU_SETSIZE - 1; core >= 0; core--) {
        if (!CPU_ISSET(core, &all))
            continue;
        if (CPU_COUNT(&last_alone) == 0)
            CPU_SET(core, &last_alone);
        snprintf(first_core, sizeof first_core, "%d", core);
        snprintf(first_place, sizeof first_place, "{%d}", core);
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
