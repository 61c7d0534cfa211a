/* Traced graphs, which take their buffers at each call. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support.h"

static cairn_graph *graph;

static int start(void **state) {
    start_test(state);
    OK(cairn_graph_create(&graph));
    return 0;
}

static int end(void **state) {
    cairn_graph_destroy(graph);
    return end_test(state);
}

#undef CASE
#define CASE(name) cmocka_unit_test_setup_teardown(name, start, end)

/* Of two floats: out = the running sum of -x, through a temporary. */
static void trace_running_sum(void) {
    cairn_tensor x;
    cairn_tensor negated;
    cairn_tensor out;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(2), &x));
    OK(cairn_graph_begin_trace(graph, stream));
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(2), &negated));
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(2), &out));
    OK(cairn_map(stream, CAIRN_NEG, &negated, (cairn_value[]){cairn_tensor_value(&x)}, 1));
    OK(cairn_scan(stream, CAIRN_SUM, &out, &negated, 0));
    cairn_buffer_free(negated.buffer);
    OK(cairn_graph_end_trace(graph, (cairn_buffer *[]){x.buffer, out.buffer}, 2));
    cairn_buffer_free(x.buffer);
    cairn_buffer_free(out.buffer);
}

static cairn_binding binding_of(const cairn_tensor *tensor, int64_t element) {
    return (cairn_binding){tensor->buffer, (tensor->offset + element) * (int64_t)sizeof(float)};
}

static cairn_status call(cairn_binding x, cairn_binding out) {
    return cairn_graph_call(graph, stream, (cairn_binding[]){x, out}, 2);
}

TEST(each_call_brings_its_own_buffers_and_none_is_kept) {
    int64_t active = cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ACTIVE_BYTES).current;
    OK(cairn_set_queue_mode(2));
    trace_running_sum();
    assert_int_equal(cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ACTIVE_BYTES).current, active);
    cairn_tensor x = holding((const double[]){1, 2, 3, 4}, CAIRN_FLOAT32, SHAPE(4));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(6));
    for (int mode = 0; mode <= 2; mode++) {
        OK(cairn_set_queue_mode(mode));
        OK(call(binding_of(&x, mode), binding_of(&out, INT64_C(2) * mode)));
    }
    CLOSE(&out, ((const double[]){-1, -3, -2, -5, -3, -7}), 0);
}

TEST(arguments_are_checked) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(4));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(2));
    cairn_binding good = binding_of(&out, 0);
    trace_running_sum();
    REFUSED(cairn_graph_replay(graph, stream), "takes 2 arguments");
    REFUSED(call((cairn_binding){NULL, 0}, good), "argument 0");
    REFUSED(call((cairn_binding){x.buffer, -4}, good), "shifted by -4");
    REFUSED(call((cairn_binding){x.buffer, INT64_MAX}, good), "shifted by");
    REFUSED(call((cairn_binding){x.buffer, 2}, good), "multiple of 4");
    REFUSED(call(good, good), "traced apart");
    OK(cairn_graph_reset(graph));
    OK(cairn_graph_begin_trace(graph, stream));
    FAILS(cairn_graph_end(graph, stream), CAIRN_BAD_STATE, "no capture open");
    REFUSED(cairn_graph_end_trace(graph, (cairn_buffer *[]){x.buffer, x.buffer}, 2), "twice");
    assert_false(cairn_stream_is_capturing(stream));
}

TEST(invalid_data_is_followed_through_a_shift) {
    cairn_tensor x = holding((const double[]){1, 2, 3, 4}, CAIRN_FLOAT32, SHAPE(4));
    cairn_tensor index = holding((const double[]){9}, CAIRN_INT64, SHAPE(1));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(2));
    cairn_tensor last = sliced(x, 0, 3, 1);
    float values[2];
    trace_running_sum();
    OK(cairn_take(stream, &last, &out, 0, &index, 1, 0));
    FAILS(cairn_stream_synchronize(stream), CAIRN_OUT_OF_RANGE, "index 9");
    OK(call(binding_of(&x, 2), binding_of(&out, 0)));
    FAILS(cairn_tensor_read(stream, &out, values, sizeof values), CAIRN_INVALID_DATA, "index 9");
    OK(call(binding_of(&x, 0), binding_of(&out, 0)));
    CLOSE(&out, ((const double[]){-1, -3}), 0);
}

static void *fill_with_one(void *tensor) {
    return cairn_fill(stream, tensor, cairn_real_value(1)) == CAIRN_OK ? tensor : NULL;
}

TEST(another_thread_uses_the_stream_meanwhile) {
    cairn_tensor x = holding((const double[]){0}, CAIRN_FLOAT32, SHAPE(1));
    pthread_t thread;
    OK(cairn_graph_begin_trace(graph, stream));
    OK(cairn_fill(stream, &x, cairn_real_value(2)));
    pthread_create(&thread, NULL, fill_with_one, &x);
    pthread_join(thread, NULL);
    OK(cairn_graph_end_trace(graph, NULL, 0));
    CLOSE(&x, (const double[]){1}, 0);
    OK(cairn_graph_replay(graph, stream));
    CLOSE(&x, (const double[]){2}, 0);
}

enum { ROWS = 24, WIDTH = 64, POINTS = ROWS * WIDTH, INPUTS = 5, CALLS = 300 };

/* out = the running sums of tanh(x weight) * x, through temporaries and a product's workspace. */
static void launch_layer(const cairn_tensor *out, const cairn_tensor *x,
                         const cairn_tensor *weight) {
    cairn_tensor hidden;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(ROWS, WIDTH), &hidden));
    cairn_value inputs[] = {cairn_tensor_value(&hidden), cairn_tensor_value(x)};
    OK(cairn_matmul(stream, &hidden, x, weight, NULL, 0.1, 0));
    OK(cairn_map(stream, CAIRN_TANH, &hidden, inputs, 1));
    OK(cairn_map(stream, CAIRN_MUL, &hidden, inputs, 2));
    OK(cairn_scan(stream, CAIRN_SUM, out, &hidden, 1));
    cairn_buffer_free(hidden.buffer);
}

typedef struct caller {
    pthread_barrier_t *start;
    cairn_stream *own_stream;
    cairn_tensor inputs, outputs; /* [INPUTS * ROWS, WIDTH] and [CALLS * ROWS, WIDTH] */
    cairn_status status;
} caller;

static void *call_many_times(void *context) {
    caller *self = context;
    pthread_barrier_wait(self->start);
    for (int64_t i = 0; i < CALLS && self->status == CAIRN_OK; i++) {
        cairn_binding arguments[] = {binding_of(&self->inputs, i % INPUTS * POINTS),
                                     binding_of(&self->outputs, i * POINTS)};
        self->status = cairn_graph_call(graph, self->own_stream, arguments, 2);
    }
    if (self->status == CAIRN_OK)
        self->status = cairn_stream_synchronize(self->own_stream);
    return NULL;
}

static void check_calls(const caller *self, const cairn_tensor *weight) {
    cairn_tensor eager = empty(CAIRN_FLOAT32, SHAPE(ROWS, WIDTH));
    assert_int_equal(self->status, CAIRN_OK);
    for (int64_t input = 0; input < INPUTS; input++) {
        cairn_tensor x = sliced(self->inputs, 0, input * ROWS, ROWS);
        launch_layer(&eager, &x, weight);
        const double *expected = values_of(&eager);
        for (int64_t i = input; i < CALLS; i += INPUTS) {
            cairn_tensor out = sliced(self->outputs, 0, i * ROWS, ROWS);
            CLOSE(&out, expected, 0);
        }
    }
}

/* With a ring for each stream, the two threads' calls also run at once. */
TEST(two_threads_call_one_graph_with_their_own_buffers) {
    cairn_tensor weight = normal(CAIRN_FLOAT32, SHAPE(WIDTH, WIDTH));
    cairn_tensor x;
    cairn_tensor out;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(ROWS, WIDTH), &x));
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(ROWS, WIDTH), &out));
    OK(cairn_graph_begin_trace(graph, stream));
    launch_layer(&out, &x, &weight);
    OK(cairn_graph_end_trace(graph, (cairn_buffer *[]){x.buffer, out.buffer}, 2));
    cairn_buffer_free(x.buffer);
    cairn_buffer_free(out.buffer);
    for (int mode = 0; mode <= 2; mode++) {
        pthread_barrier_t barrier;
        pthread_t threads[2];
        caller callers[2];
        pthread_barrier_init(&barrier, NULL, 2);
        for (int i = 0; i < 2; i++) {
            callers[i] = (caller){
                &barrier, NULL, normal(CAIRN_FLOAT32, SHAPE((int64_t)INPUTS * ROWS, WIDTH)),
                empty(CAIRN_FLOAT32, SHAPE((int64_t)CALLS * ROWS, WIDTH)), CAIRN_OK};
            OK(cairn_stream_create(&callers[i].own_stream));
        }
        OK(cairn_synchronize());
        OK(cairn_set_queue_mode(mode));
        for (int i = 0; i < 2; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, call_many_times, &callers[i]), 0);
        for (int i = 0; i < 2; i++)
            pthread_join(threads[i], NULL);
        pthread_barrier_destroy(&barrier);
        for (int i = 0; i < 2; i++) {
            check_calls(&callers[i], &weight);
            OK(cairn_stream_destroy(callers[i].own_stream));
        }
    }
}

typedef struct visitors {
    atomic_int inside, most;
} visitors;

static const char *linger(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count;
    visitors *self = context;
    int inside = atomic_fetch_add(&self->inside, 1) + 1;
    if (inside > atomic_load(&self->most))
        atomic_store(&self->most, inside);
    usleep(2000);
    atomic_fetch_sub(&self->inside, 1);
    return NULL;
}

/* All calls share the function's context, which need not be safe for two threads. */
TEST(calls_of_a_graph_with_a_host_call_take_turns) {
    visitors seen = {0};
    cairn_stream *side = NULL;
    OK(cairn_stream_create(&side));
    OK(cairn_graph_begin_trace(graph, stream));
    OK(cairn_host_call(stream, "linger", NULL, 0, linger, &seen));
    OK(cairn_graph_end_trace(graph, NULL, 0));
    for (int i = 0; i < 20; i++)
        OK(cairn_graph_replay(graph, i % 2 ? side : stream));
    OK(cairn_synchronize());
    OK(cairn_stream_destroy(side));
    assert_int_equal(atomic_load(&seen.most), 1);
}

TEST(a_seeded_draw_is_a_new_generators) {
    cairn_tensor seed = holding((const double[]){7}, CAIRN_INT64, 0, NULL);
    cairn_tensor expected = empty(CAIRN_FLOAT32, SHAPE(300));
    cairn_tensor drawn = empty(CAIRN_FLOAT32, SHAPE(300));
    OK(cairn_normal(stream, generator, &expected, 0, 1));
    OK(cairn_draw_seeded(stream, CAIRN_SEEDED_NORMAL, &drawn, &seed));
    CLOSE(&drawn, values_of(&expected), 0);
    REFUSED(cairn_draw_seeded(stream, CAIRN_SEEDED_BITS, &drawn, &seed), "should be int64");
    REFUSED(cairn_draw_seeded(stream, CAIRN_SEEDED_UNIFORM, &drawn, &drawn), "seed should be");
}

MAIN(CASE(each_call_brings_its_own_buffers_and_none_is_kept), CASE(arguments_are_checked),
     CASE(invalid_data_is_followed_through_a_shift), CASE(another_thread_uses_the_stream_meanwhile),
     CASE(two_threads_call_one_graph_with_their_own_buffers),
     CASE(calls_of_a_graph_with_a_host_call_take_turns), CASE(a_seeded_draw_is_a_new_generators))
