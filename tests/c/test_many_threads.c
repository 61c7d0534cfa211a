/* Ops split into enough tasks for 64 threads, and give the bits that one thread gives. Tasks are
 * counted, so the machine needs no such cores. */
#include <math.h>
#include <sched.h>
#include <stdatomic.h>

#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "support.h"

enum { THREADS = 64, MOST_RESULTS = 64 };

static _Atomic int64_t most_tasks; /* of one run of the pool */

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void __real_cairn_thread_pool_run(int64_t count, cairn_thread_pool_task task, void *context);

void __wrap_cairn_thread_pool_run(int64_t count, cairn_thread_pool_task task, void *context) {
    if (count > most_tasks)
        most_tasks = count;
    __real_cairn_thread_pool_run(count, task, context);
}
// NOLINTEND(bugprone-reserved-identifier)

static const double *alone[MOST_RESULTS];
static int result_count;

/* The counts below are for 8 lanes. With 16 an op takes half as long, and a strip of a packed
 * weight is four times as wide. */
static int64_t for_this_cpu(int64_t tasks) {
    return cairn_cpu_isa->lanes > 8 ? cairn_max(tasks / 4, 2) : tasks;
}

#define SPLITS(call, least)                                                                        \
    do {                                                                                           \
        OK(cairn_stream_synchronize(stream));                                                      \
        most_tasks = 0;                                                                            \
        OK(call);                                                                                  \
        OK(cairn_stream_synchronize(stream));                                                      \
        if (cairn_thread_pool_size() > 1)                                                          \
            assert_in_range(most_tasks, for_this_cpu(least), INT32_MAX);                           \
    } while (0)

/* Keeps one thread's result, or compares with that. */
static void compare(const cairn_tensor *result) {
    assert_true(result_count < MOST_RESULTS);
    const double *values = values_of(result);
    if (cairn_thread_pool_size() == 1)
        alone[result_count] = values;
    else if (memcmp(values, alone[result_count],
                    (size_t)cairn_view_count(result) * sizeof *values) != 0)
        fail_msg("result %d differs from one thread's", result_count);
    result_count++;
}

static void multiply(cairn_dtype dtype, int64_t rows, int64_t k_size, int64_t columns,
                     bool is_linear, int64_t least) {
    cairn_tensor x = normal(dtype, SHAPE(rows, k_size));
    cairn_tensor weight = is_linear ? transposed(normal(dtype, SHAPE(columns, k_size)), 0, 1)
                                    : normal(dtype, SHAPE(k_size, columns));
    cairn_tensor out = empty(dtype, SHAPE(rows, columns));
    SPLITS(cairn_matmul(stream, &out, &x, &weight, NULL, 1, 0), least);
    compare(&out);
}

static void multiply_quantized(int bits, int64_t k_size, int64_t columns, int64_t least) {
    cairn_quantized weight = {
        .format = {bits, 32, 0, CAIRN_BFLOAT16, false, false}, .rows = columns, .columns = k_size};
    int64_t shape[2];
    OK(cairn_packed_shape(&weight.format, columns, k_size, shape));
    weight.packed = empty(CAIRN_UINT8, 2, shape);
    cairn_tensor values = normal(CAIRN_FLOAT32, SHAPE(columns, k_size));
    OK(cairn_quantize(stream, &weight, &values));
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1, k_size));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, columns));
    SPLITS(cairn_quantized_matmul(stream, &out, &x, &weight, NULL, NULL), least);
    compare(&out);
}

/* Four query heads share one key head. With many queries, the gradients are checked too. */
static void attend(cairn_dtype dtype, int64_t queries, int64_t keys, cairn_attention call,
                   int64_t least) {
    cairn_tensor query = normal(dtype, SHAPE(1, 4, queries, 64));
    cairn_tensor key = normal(dtype, SHAPE(1, 1, keys, 64));
    cairn_tensor value = normal(dtype, SHAPE(1, 1, keys, 40));
    cairn_tensor out = empty(dtype, SHAPE(1, 4, queries, 40));
    cairn_tensor logsumexp = empty(CAIRN_FLOAT32, SHAPE(1, 4, queries));
    cairn_tensor random_key = empty(CAIRN_INT64, SHAPE(2));
    call.query = &query, call.key = &key, call.value = &value, call.out = &out;
    call.logsumexp = &logsumexp, call.random_key = &random_key, call.scale = 0.125;
    SPLITS(cairn_attention_forward(stream, generator, &call), least);
    compare(&out);
    compare(&logsumexp);
    if (queries == 1)
        return;
    cairn_tensor grad_out = normal(dtype, 4, out.shape);
    cairn_tensor grads[] = {empty(dtype, 4, query.shape), empty(dtype, 4, key.shape),
                            empty(dtype, 4, value.shape)};
    SPLITS(cairn_attention_backward(stream, &grads[0], &grads[1], &grads[2], &grad_out, &call), 16);
    for (int i = 0; i < CAIRN_LENGTH(grads); i++)
        compare(&grads[i]);
}

static void convolve(int64_t batch, int64_t channels, int64_t side, int64_t groups, int64_t least) {
    const cairn_convolution call = {{1, 1}, {1, 1}, {1, 1}, groups, .allows_winograd = true};
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(batch, channels, side, side));
    cairn_tensor weight = normal(CAIRN_FLOAT32, SHAPE(channels, channels / groups, 3, 3));
    cairn_tensor out = empty(CAIRN_FLOAT32, 4, x.shape);
    cairn_tensor grad = empty(CAIRN_FLOAT32, 4, weight.shape);
    SPLITS(cairn_convolution_forward(stream, &out, &x, &weight, NULL, &call), least);
    compare(&out);
    SPLITS(cairn_convolution_backward(stream, NULL, &grad, NULL, &out, &x, &weight, &call), least);
    compare(&grad);
}

/* Four of Winograd's squares by a packed weight, whose last strip is short. Tasks take parts of
 * strips, so there are as many on every CPU. An infinity makes some compute their part again. */
static void convolve_by_packed_weight(int64_t inputs, int64_t outputs, bool is_channels_last) {
    const cairn_convolution call = {{1, 1}, {1, 1}, {1, 1}, 1, .allows_winograd = true};
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(1, inputs, 8, 8));
    cairn_tensor corner = sliced(sliced(sliced(x, 1, 3, 1), 2, 0, 1), 3, 0, 1);
    OK(cairn_fill(stream, &corner, cairn_real_value(INFINITY)));
    cairn_tensor weight = normal(CAIRN_FLOAT32, SHAPE(outputs, inputs, 3, 3));
    if (is_channels_last)
        memcpy(weight.strides, (int64_t[]){9 * inputs, 1, 3 * inputs, inputs}, 4 * sizeof(int64_t));
    cairn_tensor bias = normal(CAIRN_FLOAT32, SHAPE(outputs));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, outputs, 8, 8));
    OK(cairn_buffer_allow_packing(weight.buffer));
    for (int i = 0; i < 3; i++) {
        SPLITS(cairn_convolution_forward(stream, &out, &x, &weight, &bias, &call), 0);
        assert_true(cairn_thread_pool_size() == 1 || most_tasks >= 16);
        compare(&out);
    }
    assert_true(weight.buffer->is_packed);
}

static void sum_rows(int64_t rows, int64_t columns, int64_t least) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(rows, columns));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1, columns));
    SPLITS(cairn_reduce(stream, CAIRN_SUM, &out, &x), least);
    compare(&out);
}

static void sort(cairn_tensor x, int64_t wanted, bool descending, int64_t least) {
    cairn_tensor values = empty(x.dtype, SHAPE(x.shape[0], wanted));
    cairn_tensor indices = empty(CAIRN_INT64, 2, values.shape);
    SPLITS(cairn_sort(stream, &values, &indices, &x, 1, descending), least);
    compare(&values);
    compare(&indices);
}

static void run_ops(void) {
    OK(cairn_generator_set(stream, generator, (cairn_generator_state){.seed = 1}));
    result_count = 0;
    multiply(CAIRN_FLOAT32, 1, 1536, 576, true, 32);
    multiply(CAIRN_BFLOAT16, 3, 2560, 960, true, 32);
    multiply(CAIRN_FLOAT32, 1, 768, 2304, false, 48);
    multiply(CAIRN_FLOAT32, 128, 384, 768, true, 48);
    multiply_quantized(8, 960, 960, 16);

    cairn_tensor mask = empty(CAIRN_BOOL, SHAPE(230, 530));
    OK(cairn_bernoulli(stream, generator, &mask, cairn_real_value(0.02)));
    attend(CAIRN_BFLOAT16, 1, 16000, (cairn_attention){0}, 48);
    attend(CAIRN_FLOAT32, 197, 197, (cairn_attention){.causal = true, .dropout = 0.1}, 32);
    attend(CAIRN_BFLOAT16, 230, 530, (cairn_attention){.mask = &mask}, 32);

    convolve(1, 256, 7, 1, 32);
    convolve(8, 32, 32, 1, 48);
    convolve(8, 32, 64, 32, 32);
    convolve_by_packed_weight(150, 147, false);
    convolve_by_packed_weight(160, 176, true);

    sum_rows(32, 65536, 32);
    sum_rows(1 << 20, 1, 16);

    /* bfloat16 has many equal values, which must keep their order. */
    sort(normal(CAIRN_FLOAT32, SHAPE(1, 151936)), 50, true, 32);
    sort(normal(CAIRN_BFLOAT16, SHAPE(1, 49153)), 49153, false, 12);
    sort(transposed(normal(CAIRN_BFLOAT16, SHAPE(20011, 3)), 0, 1), 6000, true, 12);
    sort(holding(zeros(13000), CAIRN_INT64, SHAPE(1, 13000)), 13000, true, 3);
}

/* One thread starts no helpers, so the pool can still grow. */
TEST(ops_split_for_many_threads_and_keep_their_bits) {
    assert_int_equal(cairn_thread_pool_size(), 1);
    run_ops();
    OK(cairn_stream_synchronize(stream));
    cairn_thread_pool_resize(THREADS);
    run_ops();
}

typedef struct meeting {
    int expected;
    atomic_int arrived, tasks_of[THREADS];
} meeting;

static void meet(void *context, int64_t task, int worker) {
    (void)task;
    meeting *self = context;
    self->tasks_of[worker]++;
    self->arrived++;
    while (self->arrived < self->expected)
        sched_yield();
}

/* No task ends until all have begun, so each needs a thread of its own. */
TEST(a_job_reaches_as_many_workers_as_it_has_tasks) {
    const int counts[] = {THREADS, 9, 2, 17, THREADS};
    if (cairn_thread_pool_size() == 1)
        cairn_thread_pool_resize(THREADS);
    for (int i = 0; i < CAIRN_LENGTH(counts); i++) {
        meeting all = {.expected = counts[i]};
        cairn_thread_pool_run(counts[i], meet, &all);
        for (int worker = 0; worker < THREADS; worker++)
            assert_int_equal(all.tasks_of[worker], worker < counts[i]);
    }
}

MAIN(CASE(ops_split_for_many_threads_and_keep_their_bits),
     CASE(a_job_reaches_as_many_workers_as_it_has_tasks))
