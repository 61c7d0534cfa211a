#include "support.h"

#include <dirent.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stream/startup.h"

enum { GUARD_BYTES = 64, GUARD = 0xA5, MOST_KEPT = 1 << 14, SKIPPED = 77 };

cairn_stream *stream;
cairn_generator *generator;

static cairn_buffer *buffers[MOST_KEPT];
static void *arrays[MOST_KEPT];
static int buffer_count, array_count;

void expect_status(cairn_status got, cairn_status wanted, const char *text, const char *file,
                   int line) {
    if (got == wanted && (got == CAIRN_OK || strstr(cairn_last_error(), text)))
        return;
    print_error("wanted status %d \"%s\", got %d \"%s\"\n", wanted, text, got,
                got == CAIRN_OK ? "" : cairn_last_error());
    _fail(file, line);
}

static cairn_tensor guard_of(cairn_buffer *buffer) {
    int64_t gap = (int64_t)cairn_buffer_size(buffer) - GUARD_BYTES;
    return (cairn_tensor){buffer, 0, CAIRN_UINT8, 2, {2, GUARD_BYTES}, {gap, 1}};
}

cairn_tensor empty(cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor tensor = cairn_view_dense(dtype, rank, shape);
    int64_t bytes = cairn_dtype_bytes(dtype);
    assert_true(buffer_count < MOST_KEPT);
    OK(cairn_buffer_allocate(stream, (size_t)(cairn_view_count(&tensor) * bytes + 2L * GUARD_BYTES),
                             &tensor.buffer));
    buffers[buffer_count++] = tensor.buffer;
    cairn_tensor guard = guard_of(tensor.buffer);
    OK(cairn_fill(stream, &guard, cairn_integer_value(GUARD)));
    tensor.offset = GUARD_BYTES / bytes;
    return tensor;
}

/* Under a sanitizer the normal quantile would take most of a large test's time, so larger tensors
 * are uniform there. */
#ifdef CAIRN_SANITIZED
static const int64_t most_normal = 1 << 14;
#else
static const int64_t most_normal = INT64_MAX;
#endif

cairn_tensor normal(cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor tensor = empty(dtype, rank, shape);
    OK(cairn_view_count(&tensor) > most_normal
           ? cairn_uniform(stream, generator, &tensor, -sqrt(3), sqrt(3))
           : cairn_normal(stream, generator, &tensor, 0, 1));
    return tensor;
}

static cairn_tensor lent_like(const cairn_tensor *tensor, const double *values) {
    cairn_tensor host = cairn_view_dense(CAIRN_FLOAT64, tensor->rank, tensor->shape);
    OK(cairn_buffer_wrap((void *)values, (size_t)cairn_view_count(&host) * sizeof(double),
                         &host.buffer));
    return host;
}

cairn_tensor holding(const double *values, cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor tensor = empty(dtype, rank, shape);
    cairn_tensor host = lent_like(&tensor, values);
    OK(cairn_copy(stream, &tensor, &host));
    cairn_buffer_free(host.buffer);
    return tensor;
}

cairn_tensor transposed(cairn_tensor tensor, int axis, int other_axis) {
    OK(cairn_tensor_transpose(&tensor, axis, other_axis, &tensor));
    return tensor;
}

cairn_tensor sliced(cairn_tensor tensor, int axis, int64_t start, int64_t length) {
    OK(cairn_tensor_slice(&tensor, axis, start, length, &tensor));
    return tensor;
}

double *zeros(int64_t count) {
    assert_true(array_count < MOST_KEPT);
    return arrays[array_count++] = calloc((size_t)count + 1, sizeof(double));
}

void free_arrays(void) {
    while (array_count > 0)
        free(arrays[--array_count]);
}

double *values_of(const cairn_tensor *tensor) {
    double *values = zeros(cairn_view_count(tensor));
    cairn_tensor host = lent_like(tensor, values);
    OK(cairn_copy(stream, &host, tensor));
    cairn_buffer_free(host.buffer);
    return values;
}

void expect_close(const cairn_tensor *tensor, const double *expected, double tolerance,
                  const char *file, int line) {
    const double *got = values_of(tensor);
    for (int64_t i = 0, count = cairn_view_count(tensor); i < count; i++) {
        if (got[i] == expected[i] || (isnan(got[i]) && isnan(expected[i])) ||
            fabs(got[i] - expected[i]) < tolerance * (1 + fabs(expected[i])))
            continue;
        print_error("element %ld of %s %s is %.17g, not %.17g\n", (long)i,
                    cairn_dtype_name(tensor->dtype), CAIRN_SHAPE_OF(tensor), got[i], expected[i]);
        _fail(file, line);
    }
}

static const char *wait_at_gate(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count;
    gate *self = context;
    sem_post(&self->entered);
    sem_wait(&self->opened);
    return NULL;
}

void gate_close(gate *self, cairn_stream *held) {
    sem_init(&self->entered, 0, 0);
    sem_init(&self->opened, 0, 0);
    OK(cairn_host_call(held, "gate", NULL, 0, wait_at_gate, self));
    sem_wait(&self->entered);
}

void gate_open(gate *self) {
    sem_post(&self->opened);
}

bool has_ring_per_stream(void) {
    return cairn_runtime_settings()->per_stream_queue;
}

int64_t quick_or_soak(int64_t quick, int64_t soak) {
    return getenv("CAIRN_TEST_SOAK") ? soak : quick;
}

static int remove_entry(const char *path, const struct stat *facts, int type, struct FTW *place) {
    (void)facts, (void)type, (void)place;
    return remove(path);
}

void remove_tree(const char *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

int exit_code_of(int (*body)(void)) {
    int status = 0;
    fflush(NULL);
    pid_t child = fork();
    if (child == 0)
        exit(body());
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

int entries_in(const char *folder) {
    int count = 0;
    DIR *listing = opendir(folder);
    assert_non_null(listing);
    for (const struct dirent *entry = NULL; listing && (entry = readdir(listing)) != NULL;)
        count += entry->d_name[0] != '.';
    if (listing)
        closedir(listing);
    return count;
}

int start_test(void **state) {
    (void)state;
    if (cairn_default_stream(&stream) == CAIRN_BAD_SETTING &&
        strstr(cairn_last_error(), "this CPU lacks"))
        exit(SKIPPED);
    OK(cairn_default_stream(&stream));
    OK(cairn_set_queue_mode(1));
    OK(cairn_set_deterministic_level(0));
    OK(cairn_generator_create(7, &generator));
    return 0;
}

void free_tensors(void) {
    OK(cairn_synchronize());
    while (buffer_count > 0) {
        unsigned char bytes[2 * GUARD_BYTES];
        cairn_tensor guard = guard_of(buffers[--buffer_count]);
        OK(cairn_tensor_read(stream, &guard, bytes, sizeof bytes));
        for (size_t i = 0; i < sizeof bytes; i++)
            assert_true(bytes[i] == GUARD);
        cairn_buffer_free(guard.buffer);
    }
}

int end_test(void **state) {
    (void)state;
    free_tensors();
    free_arrays();
    cairn_generator_destroy(generator);
    assert_int_equal(cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ALLOCATED_BYTES).current, 0);
    return 0;
}

cairn_tier tier_of(const cairn_tensor *tensor) {
    cairn_tier tier = CAIRN_RAM_HOT;
    OK(cairn_buffer_tier(tensor->buffer, &tier));
    return tier;
}

uint64_t bytes_in(cairn_tier tier) {
    cairn_tier_figures figures;
    OK(cairn_placement_figures(tier, &figures));
    return figures.bytes;
}

int end_placed_test(void **state) {
    end_test(state);
    OK(cairn_memory_empty_cache()); /* which outwaits any prefetch for an op that failed */
    CONFIGURE({"ram", NULL}, {"spill_dir", NULL}, {"spill_to", NULL}, {"budgets", NULL});
    for (cairn_tier tier = CAIRN_VRAM_HOT; tier < CAIRN_TIER_COUNT; tier++)
        assert_int_equal(bytes_in(tier), 0);
    return 0;
}

void expect_fixed_order(cairn_tensor a, cairn_tensor b, cairn_tensor other) {
    cairn_tensor all = empty(CAIRN_FLOAT32, SHAPE(a.shape[0], b.shape[1]));
    cairn_tensor one = empty(CAIRN_FLOAT32, SHAPE(1, b.shape[1]));
    cairn_tensor first = sliced(a, 0, 0, 1);
    OK(cairn_copy(stream, &other, &b));
    OK(cairn_set_deterministic_level(2));
    OK(cairn_matmul(stream, &all, &a, &b, NULL, 1, 0));
    OK(cairn_matmul(stream, &one, &first, &other, NULL, 1, 0));
    CLOSE(&one, values_of(&all), 0);
}
