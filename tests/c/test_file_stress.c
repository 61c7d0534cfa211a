/* Threads mix all that can happen to buffers that are read from a file. Each buffer has a plain
 * model of its values, which are small integers, so that products are exact. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/status.h"
#include "support.h"

enum {
    THREADS = 3,
    TENSORS = 3,
    SMALLS = 40,
    MOST_SMALL = 3000,
    FILE_LENGTH = 1 << 21,
    MOST_LENGTH = 1 << 20,
    WIDTH = 64,
    HEIGHT = 200,
    EXPERT = WIDTH * HEIGHT,
    MOST_EXPERTS = MOST_LENGTH / EXPERT
};

typedef struct modelled {
    cairn_tensor tensor;
    float *values;
} modelled;

typedef struct user {
    pthread_t thread;
    unsigned seed;
    cairn_stream *stream;
    modelled large[TENSORS], small[SMALLS];
    float *read;
    char failure[CAIRN_MESSAGE_SIZE];
} user;

static char path[] = "/var/tmp/cairn-file-stress-XXXXXX";
static float contents[FILE_LENGTH];
static const float *mapped;

static int64_t below(user *self, int64_t bound) {
    return rand_r(&self->seed) % bound;
}

static int64_t length_of(const modelled *one) {
    return one->tensor.shape[0];
}

static size_t bytes_of(int64_t length) {
    return (size_t)length * sizeof(float);
}

static modelled *any_large(user *self) {
    return &self->large[below(self, TENSORS)];
}

static modelled *any(user *self) {
    return below(self, 3) ? any_large(self) : &self->small[below(self, SMALLS)];
}

static cairn_tensor range_of(const modelled *one, int64_t start, int64_t length) {
    return (cairn_tensor){one->tensor.buffer, start, CAIRN_FLOAT32, 1, {length}, {1}};
}

/* Frees the old buffer, whose ops may still be queued. */
static void replace(modelled *one, cairn_buffer *buffer, const float *values, int64_t length) {
    cairn_buffer_free(one->tensor.buffer);
    one->tensor = (cairn_tensor){buffer, 0, CAIRN_FLOAT32, 1, {length}, {1}};
    memmove(one->values, values, bytes_of(length));
}

static cairn_status load_into(user *self, modelled *one, int64_t length) {
    const int64_t start = below(self, FILE_LENGTH - length);
    cairn_buffer *buffer = NULL;
    CAIRN_TRY(
        cairn_buffer_from_file(self->stream, path, bytes_of(start), bytes_of(length), &buffer));
    replace(one, buffer, contents + start, length);
    return CAIRN_OK;
}

static cairn_status load(user *self) {
    return load_into(self, any_large(self), EXPERT + below(self, MOST_LENGTH - EXPERT));
}

static cairn_status duplicate(user *self) {
    const modelled *from = any_large(self);
    cairn_tensor made;
    CAIRN_TRY(cairn_tensor_allocate(self->stream, CAIRN_FLOAT32, SHAPE(length_of(from)), &made));
    cairn_status status = cairn_copy(self->stream, &made, &from->tensor);
    replace(any_large(self), made.buffer, from->values, length_of(from));
    return status;
}

static cairn_status copy_some(user *self) {
    const modelled *from = any_large(self);
    modelled *to = any(self);
    const int64_t length = 1 + below(self, cairn_min(length_of(from), length_of(to)));
    const cairn_tensor input = range_of(from, below(self, length_of(from) - length + 1), length);
    const cairn_tensor out = range_of(to, below(self, length_of(to) - length + 1), length);
    if (from == to)
        return CAIRN_OK;
    memcpy(to->values + out.offset, from->values + input.offset, bytes_of(length));
    return cairn_copy(self->stream, &out, &input);
}

static cairn_tensor some_of(user *self, const modelled *one) {
    const int64_t length = below(self, 3) ? 1 + below(self, length_of(one)) : length_of(one);
    return range_of(one, below(self, length_of(one) - length + 1), length);
}

static cairn_status write_from_mapping(user *self) {
    modelled *to = any(self);
    const cairn_tensor out = some_of(self, to);
    const int64_t start = below(self, FILE_LENGTH - out.shape[0]);
    memcpy(to->values + out.offset, contents + start, bytes_of(out.shape[0]));
    return cairn_tensor_write(self->stream, &out, mapped + start, bytes_of(out.shape[0]));
}

UNSANITIZED static cairn_status fill_range(user *self, modelled *one, cairn_tensor out) {
    const int64_t value = below(self, 100);
    for (int64_t i = 0; i < out.shape[0]; i++)
        one->values[out.offset + i] = (float)value;
    return cairn_fill(self->stream, &out, cairn_integer_value(value));
}

static cairn_status fill(user *self) {
    modelled *one = any(self);
    return fill_range(self, one, some_of(self, one));
}

static cairn_status renew_small(user *self, modelled *one) {
    const int64_t length = 1 + below(self, MOST_SMALL);
    if (below(self, 8) == 0)
        return load_into(self, one, length);
    cairn_buffer_free(one->tensor.buffer);
    one->tensor.buffer = NULL;
    CAIRN_TRY(cairn_tensor_allocate(self->stream, CAIRN_FLOAT32, SHAPE(length), &one->tensor));
    return fill_range(self, one, one->tensor);
}

static cairn_status renew_smalls(user *self) {
    for (int i = 0; i < SMALLS / 3; i++)
        CAIRN_TRY(renew_small(self, &self->small[below(self, SMALLS)]));
    return CAIRN_OK;
}

static cairn_status expect(user *self, cairn_tensor tensor, const float *values) {
    const size_t size = bytes_of(cairn_view_count(&tensor));
    CAIRN_TRY(cairn_tensor_read(self->stream, &tensor, self->read, size));
    CAIRN_REQUIRE(memcmp(self->read, values, size) == 0, "%zu bytes are not as their model", size);
    return CAIRN_OK;
}

static cairn_status check(user *self) {
    const modelled *one = any(self);
    const cairn_tensor some = some_of(self, one);
    return expect(self, some, one->values + some.offset);
}

UNSANITIZED static void add_up_rows(const float *expert, float sums[HEIGHT]) {
    for (int i = 0; i < EXPERT; i++)
        sums[i / WIDTH] += expert[i];
}

/* Two rows of ones each choose an expert, which leaves its parts partly loaded. */
static cairn_status multiply(user *self) {
    const modelled *stack = any_large(self);
    const int64_t experts = length_of(stack) / EXPERT;
    const int64_t first = below(self, experts);
    const int64_t second = first + below(self, experts - first);
    cairn_tensor weights[MOST_EXPERTS], ones = {0}, out = {0}, ends = {0};
    int64_t bounds[MOST_EXPERTS];
    float sums[2 * HEIGHT] = {0};
    for (int64_t i = 0; i < experts; i++) {
        weights[i] = (cairn_tensor){stack->tensor.buffer, i * EXPERT, CAIRN_FLOAT32, 2,
                                    {WIDTH, HEIGHT},      {1, WIDTH}};
        bounds[i] = (i >= first) + (i >= second);
    }
    add_up_rows(stack->values + first * EXPERT, sums);
    add_up_rows(stack->values + second * EXPERT, sums + HEIGHT);
    CAIRN_TRY(cairn_tensor_allocate(self->stream, CAIRN_FLOAT32, SHAPE(2, WIDTH), &ones));
    CAIRN_TRY(cairn_tensor_allocate(self->stream, CAIRN_FLOAT32, SHAPE(2, HEIGHT), &out));
    CAIRN_TRY(cairn_tensor_allocate(self->stream, CAIRN_INT64, SHAPE(experts), &ends));
    CAIRN_TRY(cairn_fill(self->stream, &ones, cairn_integer_value(1)));
    CAIRN_TRY(cairn_tensor_write(self->stream, &ends, bounds, (size_t)experts * sizeof *bounds));
    CAIRN_TRY(cairn_grouped_matmul(self->stream, &out, &ones, weights, NULL, &ends));
    cairn_buffer_free(ones.buffer);
    cairn_buffer_free(ends.buffer);
    cairn_status status = expect(self, out, sums);
    cairn_buffer_free(out.buffer);
    return status;
}

static cairn_status move(user *self) {
    const cairn_tier tier = (cairn_tier)(CAIRN_RAM_HOT + below(self, 4 + CAIRN_HAVE_ZSTD));
    cairn_status status = (below(self, 4) ? cairn_buffer_demote : cairn_buffer_promote)(
        any(self)->tensor.buffer, tier, NULL);
    return status == CAIRN_REFUSED ? CAIRN_OK : status;
}

static cairn_status change_settings(user *self) {
    static const char *const budgets[] = {"24M", "24M", "32M", NULL};
    if (below(self, 2))
        return cairn_placement_release_file(path);
    const cairn_setting budget = {"ram", budgets[below(self, CAIRN_LENGTH(budgets))]};
    return cairn_placement_configure(&budget, 1, NULL, NULL);
}

static cairn_status work(user *self) {
    static cairn_status (*const deeds[])(user *) = {
        load,  load,     duplicate, copy_some, write_from_mapping, fill, renew_smalls,
        check, multiply, multiply,  move,      change_settings};
    for (int i = 0; i < TENSORS; i++)
        CAIRN_TRY(load_into(self, &self->large[i], MOST_LENGTH));
    for (int i = 0; i < SMALLS; i++)
        CAIRN_TRY(renew_small(self, &self->small[i]));
    for (int64_t left = quick_or_soak(120, 3000); left > 0; left--)
        CAIRN_TRY(deeds[below(self, CAIRN_LENGTH(deeds))](self));
    for (int i = 0; i < TENSORS; i++)
        CAIRN_TRY(expect(self, self->large[i].tensor, self->large[i].values));
    for (int i = 0; i < SMALLS; i++)
        CAIRN_TRY(expect(self, self->small[i].tensor, self->small[i].values));
    return CAIRN_OK;
}

static void *run_user(void *context) {
    user *self = context;
    float *values = malloc(bytes_of((TENSORS + 1L) * MOST_LENGTH + (int64_t)SMALLS * MOST_SMALL));
    self->read = values + (int64_t)TENSORS * MOST_LENGTH;
    for (int64_t i = 0; i < TENSORS; i++)
        self->large[i].values = values + i * MOST_LENGTH;
    for (int64_t i = 0; i < SMALLS; i++)
        self->small[i].values = self->read + MOST_LENGTH + i * MOST_SMALL;
    if (!values || work(self) != CAIRN_OK)
        snprintf(self->failure, sizeof self->failure, "%s", cairn_last_error());
    for (int i = 0; i < TENSORS; i++)
        cairn_buffer_free(self->large[i].tensor.buffer);
    for (int i = 0; i < SMALLS; i++)
        cairn_buffer_free(self->small[i].tensor.buffer);
    free(values);
    return NULL;
}

TEST(threads_share_a_file_and_a_budget) {
    static user users[THREADS];
    CONFIGURE({"ram", "24M"});
    for (unsigned i = 0; i < THREADS; i++) {
        users[i].seed = i + 1;
        OK(cairn_stream_create(&users[i].stream));
        assert_int_equal(pthread_create(&users[i].thread, NULL, run_user, &users[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(users[i].thread, NULL);
    for (int i = 0; i < THREADS; i++) {
        assert_string_equal(users[i].failure, "");
        OK(cairn_stream_destroy(users[i].stream));
    }
    assert_true(cairn_placement_count(CAIRN_BYTES_STORED) > 0);
}

UNSANITIZED static void make_contents(void) {
    uint64_t state = 1;
    for (int i = 0; i < FILE_LENGTH; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        contents[i] = (float)(state >> 52);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {PLACED(threads_share_a_file_and_a_budget)};
    make_contents();
    int file = mkstemp(path);
    int failed =
        file < 0 || write(file, contents, sizeof contents) != sizeof contents ||
        (mapped = mmap(NULL, sizeof contents, PROT_READ, MAP_PRIVATE, file, 0)) == MAP_FAILED ||
        cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failed;
}
