/* Building routines, and finding them again. Each build is a process of its own. The linker sends
 * dlopen and memfd_create through this file, which stands in for a locked-down machine. */
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>

#include "base/files.h"
#include "cpu/jit/jit.h"
#include "support.h"

enum { NOT_BUILT = 100 };

static char folder[PATH_MAX];
static cairn_jit_settings settings;
static const char *wanted; /* a routine for each letter, which returns it; a space ends a batch */
static const char *flags;
static bool cache_is_noexec, memory_is_noexec, ignores_children;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_dlopen(const char *path, int mode);
int __real_memfd_create(const char *name, unsigned mode);

void *__wrap_dlopen(const char *path, int mode) {
    return __real_dlopen(cache_is_noexec && strstr(path, settings.cache_folder) ? "/" : path, mode);
}

int __wrap_memfd_create(const char *name, unsigned mode) {
    errno = EACCES;
    return memory_is_noexec ? -1 : __real_memfd_create(name, mode);
}
// NOLINTEND(bugprone-reserved-identifier)

static bool build_batch(const char *letters, int count) {
    cairn_list routines = {0};
    for (int i = 0; i < count; i++) {
        char text[64];
        cairn_routine *routine = NULL;
        snprintf(text, sizeof text, "(void) { return '%c'; }\n", letters[i]);
        OK(cairn_jit_routine(text, &routine));
        OK(cairn_list_add(&routines, routine));
    }
    cairn_jit_build(&settings, flags, "", &routines);
    bool is_right = true;
    for (int i = 0; i < routines.count; i++) {
        cairn_code code = atomic_load(&((cairn_routine *)routines.items[i])->code);
        is_right &= code && ((int (*)(void))code)() == letters[i];
    }
    cairn_list_clear(&routines, NULL);
    return is_right;
}

static int build_all(void) {
    if (ignores_children)
        signal(SIGCHLD, SIG_IGN);
    for (const char *rest = wanted; *rest; rest += strspn(rest, " ")) {
        int count = (int)strcspn(rest, " ");
        if (!build_batch(rest, count))
            return NOT_BUILT;
        rest += count;
    }
    return (int)cairn_count(CAIRN_COUNT_COMPILATIONS);
}

static int compilations_of(const char *letters) {
    wanted = letters;
    return exit_code_of(build_all);
}

static int start(void **state) {
    (void)state;
    OK(cairn_jit_settings_read(&settings));
    flags = "-O0";
    cache_is_noexec = memory_is_noexec = ignores_children = false;
    return !cairn_make_unique_folder(folder, cairn_temporary_folder(), "cairn-jit-") ||
           !cairn_join_path(settings.cache_folder, folder, "cache");
}

static int end(void **state) {
    (void)state;
    remove_tree(folder);
    return 0;
}

static void use_as_compiler(const char *script) {
    assert_true(cairn_join_path(settings.compiler, folder, "compiler"));
    assert_true(
        cairn_write_file(settings.compiler, &(cairn_bytes){(char *)script, strlen(script)}, 1));
}

TEST(a_routine_is_found_whatever_it_was_built_with) {
    assert_int_equal(compilations_of("abc de f"), 3);
    assert_int_equal(compilations_of("b"), 0);
    assert_int_equal(compilations_of("fec ad"), 0);
    assert_int_equal(compilations_of("agf"), 1);
    assert_int_equal(compilations_of("g"), 0);
}

TEST(other_flags_are_other_code) {
    assert_int_equal(compilations_of("ab"), 1);
    flags = "-O1";
    assert_int_equal(compilations_of("a"), 1);
}

TEST(a_routine_whose_bundle_was_evicted_is_built_again) {
    settings.cache_size = 8192; /* room for the two small entries alone */
    assert_int_equal(compilations_of("ab"), 1);
    assert_int_equal(compilations_of("ba"), 1);
}

TEST(a_noexec_cache_gives_code_and_keeps_it) {
    cache_is_noexec = true;
    assert_int_equal(compilations_of("a b cd"), 3);
    assert_int_equal(compilations_of("d b a"), 0);
    memory_is_noexec = true;
    assert_int_equal(compilations_of("d b e"), 1);
}

/* Like clang, this compiler fails if it inherits the ignored signal. */
TEST(an_ignored_sigchld_gives_code) {
    ignores_children = true;
    use_as_compiler("#!/bin/bash\n[ -z \"$(trap -p CHLD)\" ] && exec \"${CAIRN_CC:-cc}\" \"$@\"\n");
    assert_int_equal(compilations_of("a"), 1);
}

TEST(an_object_that_is_cut_short_is_not_loaded) {
    ignores_children = true;
    use_as_compiler("#!/bin/sh\n\"${CAIRN_CC:-cc}\" \"$@\" && truncate -s 2000 \"$5\"; exit 1\n");
    assert_int_equal(compilations_of("a"), NOT_BUILT);
}

#define CACHED(name) cmocka_unit_test_setup_teardown(name, start, end)

MAIN(CACHED(a_routine_is_found_whatever_it_was_built_with), CACHED(other_flags_are_other_code),
     CACHED(a_routine_whose_bundle_was_evicted_is_built_again),
     CACHED(a_noexec_cache_gives_code_and_keeps_it), CACHED(an_ignored_sigchld_gives_code),
     CACHED(an_object_that_is_cut_short_is_not_loaded))
