/* What the C tests share. Tensors and arrays that these make last until the test ends. */
#ifndef CAIRN_TESTS_SUPPORT_H
#define CAIRN_TESTS_SUPPORT_H

#include <math.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "cairn/cairn.h"
#include "ir/view.h"

extern cairn_stream *stream;
extern cairn_generator *generator;

#define OK(call) expect_status(call, CAIRN_OK, "", __FILE__, __LINE__)
#define FAILS(call, status, text) expect_status(call, status, text, __FILE__, __LINE__)
#define REFUSED(call, text) FAILS(call, CAIRN_INVALID_ARGUMENT, text)
void expect_status(cairn_status got, cairn_status wanted, const char *text, const char *file,
                   int line);

/* Expands to a rank and a shape. */
#define SHAPE(...)                                                                                 \
    (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (const int64_t[]) {                 \
        __VA_ARGS__                                                                                \
    }

/* For a plain loop that works out what to expect, where a sanitizer would spend its time on the
 * test's own arrays. */
#define UNSANITIZED __attribute__((noinline, no_sanitize("address", "thread", "undefined")))

/* Has guard bytes on both sides, which are checked when the test ends. */
cairn_tensor empty(cairn_dtype dtype, int rank, const int64_t *shape);
/* Random, with mean 0 and variance 1. */
cairn_tensor normal(cairn_dtype dtype, int rank, const int64_t *shape);
cairn_tensor holding(const double *values, cairn_dtype dtype, int rank, const int64_t *shape);
cairn_tensor transposed(cairn_tensor tensor, int axis, int other_axis);
cairn_tensor sliced(cairn_tensor tensor, int axis, int64_t start, int64_t length);

/* Before the test ends. */
void free_tensors(void);
void free_arrays(void);

double *zeros(int64_t count);

/* In row-major order. */
double *values_of(const cairn_tensor *tensor);

/* Within tolerance * (1 + |expected|). A tolerance of 0 asks for equality. */
#define CLOSE(tensor, expected, tolerance)                                                         \
    expect_close(tensor, expected, tolerance, __FILE__, __LINE__)
void expect_close(const cairn_tensor *tensor, const double *expected, double tolerance,
                  const char *file, int line);

/* At deterministic level 2, the first row of a b has the same bits when it is multiplied alone, by
 * a copy of b in `other`, which has another layout. */
void expect_fixed_order(cairn_tensor a, cairn_tensor b, cairn_tensor other);

/* Holds a stream up until it is opened. */
typedef struct gate {
    sem_t entered, opened;
} gate;
void gate_close(gate *self, cairn_stream *held);
void gate_open(gate *self);

bool has_ring_per_stream(void);

/* The first in `make test`, and the second in `make soak`, which sets CAIRN_TEST_SOAK. */
int64_t quick_or_soak(int64_t quick, int64_t soak);

/* The entries of a folder, such as /proc/self/fd. */
int entries_in(const char *folder);

void remove_tree(const char *path);

/* Runs `body` in a forked child. -1 if a signal ended it. */
int exit_code_of(int (*body)(void));

#define CONFIGURE(...)                                                                             \
    OK(cairn_placement_configure(                                                                  \
        (cairn_setting[]){__VA_ARGS__},                                                            \
        (int)(sizeof((cairn_setting[]){__VA_ARGS__}) / sizeof(cairn_setting)), NULL, NULL))
cairn_tier tier_of(const cairn_tensor *tensor);
uint64_t bytes_in(cairn_tier tier);

/* Exits with 77, which counts as skipped, if CAIRN_ISA names what this CPU lacks. */
int start_test(void **state);
int end_test(void **state);

/* Also puts the placement settings back, and checks that every tier is empty. */
int end_placed_test(void **state);

#define TEST(name) static void name(void **state __attribute__((unused)))
#define CASE(name) cmocka_unit_test_setup_teardown(name, start_test, end_test)
#define PLACED(name) cmocka_unit_test_setup_teardown(name, start_test, end_placed_test)
#define MAIN(...)                                                                                  \
    int main(void) {                                                                               \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                           \
        return cmocka_run_group_tests(tests, NULL, NULL);                                          \
    }

#endif
