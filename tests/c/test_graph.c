/* Capture and replay: streams, memory, generators and failures. */
#include <pthread.h>

#include "support.h"

static cairn_stream *side;
static cairn_graph *graph;

static int start(void **state) {
    start_test(state);
    OK(cairn_stream_create(&side));
    OK(cairn_graph_create(&graph));
    return 0;
}

static int end(void **state) {
    cairn_graph_destroy(graph);
    OK(cairn_stream_destroy(side));
    return end_test(state);
}

#undef CASE
#define CASE(name) cmocka_unit_test_setup_teardown(name, start, end)
#define NOT_NOW(call, text) FAILS(call, CAIRN_BAD_STATE, text)

static void begin(void) {
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
}

static cairn_status add(cairn_stream *on, const cairn_tensor *out, const cairn_tensor *x,
                        double y) {
    return cairn_map(on, CAIRN_ADD, out,
                     (cairn_value[]){cairn_tensor_value(x), cairn_real_value(y)}, 2);
}

static void follow(cairn_stream *later, cairn_stream *earlier) {
    cairn_event *event = NULL;
    OK(cairn_event_create(false, &event));
    OK(cairn_event_record(event, earlier));
    OK(cairn_stream_wait_event(later, event));
    cairn_event_destroy(event);
}

TEST(capture_runs_nothing_and_each_replay_runs_it_all) {
    cairn_tensor x = holding((const double[]){1, 2}, CAIRN_FLOAT32, SHAPE(2));
    begin();
    OK(add(side, &x, &x, 10));
    OK(cairn_graph_end(graph, side));
    CLOSE(&x, ((const double[]){1, 2}), 0);
    for (int mode = 0; mode <= 2; mode++) {
        OK(cairn_set_queue_mode(mode));
        OK(cairn_graph_replay(graph, stream));
    }
    CLOSE(&x, ((const double[]){31, 32}), 0);
}

TEST(beginning_refuses_in_order) {
    begin();
    OK(cairn_graph_end(graph, side));
    OK(cairn_set_queue_mode(2));
    NOT_NOW(cairn_graph_begin(graph, stream, 0, CAIRN_CAPTURE_GLOBAL), "TASK_QUEUE_ENABLE = 2");
    OK(cairn_set_queue_mode(1));
    NOT_NOW(cairn_graph_begin(graph, stream, 0, CAIRN_CAPTURE_GLOBAL), "already owns a captured");
    OK(cairn_graph_reset(graph));
    NOT_NOW(cairn_graph_begin(graph, stream, 0, CAIRN_CAPTURE_GLOBAL), "non-default stream");
    REFUSED(cairn_graph_begin(graph, side, UINT64_MAX, CAIRN_CAPTURE_GLOBAL), "no graph pool");
    REFUSED(cairn_graph_begin(graph, side, 0, (cairn_capture_mode)3), "capture mode");
    REFUSED(cairn_graph_begin(NULL, side, 0, CAIRN_CAPTURE_GLOBAL), "graph is NULL");
    NOT_NOW(cairn_graph_replay(graph, stream), "without a preceding successful capture");
    NOT_NOW(cairn_graph_end(graph, side), "no capture open");
}

TEST(what_cannot_be_captured_is_refused_and_the_capture_goes_on) {
    cairn_tensor x = holding((const double[]){1}, CAIRN_FLOAT32, SHAPE(1));
    cairn_event *event = NULL;
    float value = 0;
    bool done = false;
    OK(cairn_event_create(true, &event));
    begin();
    OK(add(side, &x, &x, 1));
    OK(cairn_event_record(event, side));
    NOT_NOW(cairn_stream_synchronize(side), "wait for a stream");
    NOT_NOW(cairn_stream_query(side, &done), "query a stream");
    NOT_NOW(cairn_synchronize(), "synchronize the device");
    NOT_NOW(cairn_event_synchronize(event), "event");
    NOT_NOW(cairn_tensor_read(side, &x, &value, sizeof value), "ordinary host memory");
    NOT_NOW(cairn_tensor_write(side, &x, &value, sizeof value), "ordinary host memory");
    NOT_NOW(cairn_host_begin(side, NULL, 0), "from the host");
    NOT_NOW(cairn_set_queue_mode(0), "during NPU graph capture");
    NOT_NOW(cairn_graph_replay(graph, side), "replay a graph");
    NOT_NOW(cairn_stream_destroy(side), "destroy a stream");
    NOT_NOW(cairn_graph_end(graph, stream), "same stream it began on");
    OK(add(side, &x, &x, 2));
    OK(cairn_graph_end(graph, side));
    OK(cairn_event_synchronize(event));
    cairn_event_destroy(event);
    OK(cairn_graph_replay(graph, stream));
    CLOSE(&x, (const double[]){4}, 0);
}

static void *synchronize_device(void *status) {
    *(cairn_status *)status = cairn_synchronize();
    return NULL;
}

TEST(the_mode_says_which_threads_may_synchronize) {
    for (int mode = CAIRN_CAPTURE_GLOBAL; mode <= CAIRN_CAPTURE_RELAXED; mode++) {
        cairn_status elsewhere = CAIRN_OK;
        pthread_t thread;
        OK(cairn_graph_begin(graph, side, 0, (cairn_capture_mode)mode));
        pthread_create(&thread, NULL, synchronize_device, &elsewhere);
        pthread_join(thread, NULL);
        assert_int_equal(elsewhere == CAIRN_OK, mode != CAIRN_CAPTURE_GLOBAL);
        assert_int_equal(cairn_synchronize() == CAIRN_OK, mode == CAIRN_CAPTURE_RELAXED);
        OK(cairn_graph_reset(graph));
    }
}

TEST(side_streams_must_lead_back_to_the_first) {
    cairn_tensor x = holding((const double[]){1}, CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor late = holding((const double[]){1}, CAIRN_FLOAT32, SHAPE(1));
    cairn_stream *others[2];
    OK(cairn_stream_create(&others[0]));
    OK(cairn_stream_create(&others[1]));
    for (int late_work = 1; late_work >= 0; late_work--) {
        begin();
        follow(others[0], side);
        OK(add(others[0], &x, &x, 1));
        follow(others[1], others[0]);
        OK(add(others[1], &x, &x, 10));
        follow(side, others[1]);
        if (late_work)
            OK(add(others[0], &late, &late, 100));
        FAILS(cairn_graph_end(graph, side), late_work ? CAIRN_BAD_STATE : CAIRN_OK,
              late_work ? "not joined back" : "");
        assert_false(cairn_stream_is_capturing(side) || cairn_stream_is_capturing(others[0]));
    }
    OK(cairn_graph_replay(graph, stream));
    CLOSE(&x, (const double[]){12}, 0);
    OK(cairn_stream_destroy(others[0]));
    OK(cairn_stream_destroy(others[1]));
}

TEST(an_input_that_is_freed_lasts_until_the_graph_is_reset) {
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor input;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(1), &input));
    OK(cairn_fill(stream, &input, cairn_real_value(5)));
    begin();
    OK(add(side, &out, &input, 1));
    cairn_buffer_free(input.buffer);
    OK(cairn_graph_end(graph, side));
    cairn_tensor next;
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(1), &next));
    OK(cairn_fill(stream, &next, cairn_real_value(-1)));
    cairn_buffer_free(next.buffer);
    OK(cairn_graph_replay(graph, stream));
    CLOSE(&out, (const double[]){6}, 0);
    int64_t active = cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ACTIVE_BYTES).current;
    OK(cairn_graph_reset(graph));
    assert_true(cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_ACTIVE_BYTES).current < active);
}

TEST(a_captures_buffer_that_another_stream_fills_is_no_temporary) {
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor constant;
    begin();
    OK(cairn_tensor_allocate(side, CAIRN_FLOAT32, SHAPE(1), &constant));
    OK(cairn_fill(stream, &constant, cairn_real_value(5)));
    OK(add(side, &out, &constant, 1));
    cairn_buffer_free(constant.buffer);
    OK(cairn_graph_end(graph, side));
    OK(cairn_graph_replay(graph, stream));
    CLOSE(&out, (const double[]){6}, 0);
}

TEST(a_failure_in_a_replay_spoils_only_what_depends_on_it) {
    cairn_tensor table = holding((const double[]){1, 2, 3}, CAIRN_FLOAT32, SHAPE(3));
    cairn_tensor index = holding((const double[]){7}, CAIRN_INT64, SHAPE(1));
    cairn_tensor derived = empty(CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor count = holding((const double[]){0}, CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor picked;
    float value = 0;
    begin();
    OK(cairn_tensor_allocate(side, CAIRN_FLOAT32, SHAPE(1), &picked));
    OK(cairn_take(side, &picked, &table, 0, &index, 1, 0));
    OK(add(side, &derived, &picked, 10));
    OK(add(side, &count, &count, 1));
    cairn_buffer_free(picked.buffer);
    OK(cairn_graph_end(graph, side));
    OK(cairn_graph_replay(graph, stream));
    FAILS(cairn_stream_synchronize(stream), CAIRN_OUT_OF_RANGE, "take: index 7");
    FAILS(cairn_tensor_read(stream, &derived, &value, sizeof value), CAIRN_INVALID_DATA, "index 7");
    OK(cairn_fill(stream, &index, cairn_integer_value(2)));
    OK(cairn_graph_replay(graph, stream));
    CLOSE(&derived, (const double[]){13}, 0);
    CLOSE(&count, (const double[]){2}, 0);
}

static const char *double_it(const cairn_operand *operands, int count, void *calls) {
    (void)count;
    *(float *)cairn_view_data(&operands[1].tensor) =
        2 * *(const float *)cairn_view_data(&operands[0].tensor);
    ++*(int *)calls;
    return NULL;
}

static void mark_released(void *calls) {
    *(int *)calls = -*(int *)calls;
}

TEST(a_host_call_runs_at_each_replay_and_its_context_lasts_until_reset) {
    cairn_tensor x = holding((const double[]){1}, CAIRN_FLOAT32, SHAPE(1));
    cairn_tensor doubled;
    int calls = 0;
    NOT_NOW(cairn_capture_adopt(side, mark_released, &calls), "not being captured");
    begin();
    OK(cairn_tensor_allocate(side, CAIRN_FLOAT32, SHAPE(1), &doubled));
    OK(cairn_capture_adopt(side, mark_released, &calls));
    OK(cairn_host_call(side, "double", (cairn_operand[]){{x, CAIRN_READ}, {doubled, CAIRN_WRITE}},
                       2, double_it, &calls));
    OK(add(side, &x, &doubled, 1));
    cairn_buffer_free(doubled.buffer);
    OK(cairn_graph_end(graph, side));
    for (int i = 0; i < 3; i++)
        OK(cairn_graph_replay(graph, stream));
    OK(cairn_graph_reset(graph));
    assert_int_equal(calls, -3);
    CLOSE(&x, (const double[]){15}, 0);
}

TEST(a_replay_takes_its_key_when_it_is_queued) {
    cairn_tensor drawn = empty(CAIRN_FLOAT32, SHAPE(8));
    cairn_tensor expected = empty(CAIRN_FLOAT32, SHAPE(8));
    gate held;
    begin();
    OK(cairn_uniform(side, generator, &drawn, 0, 1));
    OK(cairn_graph_end(graph, side));
    OK(cairn_generator_set(NULL, generator, (cairn_generator_state){3, 40, 0}));
    gate_close(&held, stream);
    OK(cairn_graph_replay(graph, stream));
    OK(cairn_generator_set(NULL, generator, (cairn_generator_state){3, 40, 0}));
    OK(cairn_uniform(stream, generator, &expected, 0, 1));
    gate_open(&held);
    CLOSE(&drawn, values_of(&expected), 0);
}

enum { THREADS = 3, REPLAYS = 50, LENGTH = 1 << 15 };

typedef struct job {
    uint64_t pool;
    cairn_tensor total;
    int failures;
} job;

/* The scan keeps the temporary in the arena. */
static void *capture_and_replay(void *context) {
    job *self = context;
    cairn_stream *own = NULL;
    cairn_graph *mine = NULL;
    cairn_tensor steps = {0};
    self->failures += cairn_stream_create(&own) || cairn_graph_create(&mine) ||
                      cairn_graph_begin(mine, own, self->pool, CAIRN_CAPTURE_THREAD_LOCAL) ||
                      cairn_tensor_allocate(own, CAIRN_FLOAT32, SHAPE(LENGTH, 1), &steps);
    if (self->failures)
        return NULL;
    self->failures +=
        add(own, &steps, &self->total, 1) || cairn_scan(own, CAIRN_SUM, &self->total, &steps, 1);
    cairn_buffer_free(steps.buffer);
    self->failures += cairn_graph_end(mine, own) != CAIRN_OK;
    for (int i = 0; i < REPLAYS; i++)
        self->failures += cairn_graph_replay(mine, own) != CAIRN_OK;
    cairn_graph_destroy(mine);
    self->failures += cairn_stream_destroy(own) != CAIRN_OK;
    return NULL;
}

TEST(threads_capture_and_replay_in_one_pool) {
    pthread_t threads[THREADS];
    job jobs[THREADS];
    uint64_t pool = cairn_graph_new_pool();
    for (int i = 0; i < THREADS; i++) {
        jobs[i] = (job){pool, empty(CAIRN_FLOAT32, SHAPE(LENGTH, 1)), 0};
        OK(cairn_fill(stream, &jobs[i].total, cairn_real_value(1000.0 * i)));
    }
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, capture_and_replay, &jobs[i]);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(jobs[i].failures, 0);
        const double *totals = values_of(&jobs[i].total);
        for (int k = 0; k < LENGTH; k++)
            assert_true(totals[k] == 1000 * i + REPLAYS);
    }
}

static int64_t reserved_bytes(void) {
    return cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES).current;
}

/* The output is made just after a much larger buffer is freed, and must not pin that one's place.
 */
static cairn_tensor capture_tiny(cairn_graph *tiny, const cairn_tensor *x, double addend) {
    cairn_tensor out;
    cairn_buffer *larger = NULL;
    OK(cairn_graph_begin(tiny, side, 0, CAIRN_CAPTURE_GLOBAL));
    OK(cairn_buffer_allocate(side, 1 << 20, &larger));
    cairn_buffer_free(larger);
    OK(cairn_tensor_allocate(side, CAIRN_FLOAT32, SHAPE(1), &out));
    OK(add(side, &out, x, addend));
    OK(cairn_graph_end(tiny, side));
    return out;
}

TEST(tiny_graphs_share_segments_and_give_them_back) {
    enum { GRAPHS = 100 };
    cairn_graph *graphs[GRAPHS];
    cairn_tensor outs[GRAPHS];
    cairn_tensor x = holding((const double[]){1}, CAIRN_FLOAT32, SHAPE(1));
    OK(cairn_memory_empty_cache());
    const int64_t before = reserved_bytes();
    for (int i = 0; i < GRAPHS; i++) {
        OK(cairn_graph_create(&graphs[i]));
        outs[i] = capture_tiny(graphs[i], &x, i);
        OK(cairn_graph_replay(graphs[i], stream));
    }
    assert_in_range(reserved_bytes() - before, 1, 6 << 20);
    assert_ptr_equal(cairn_buffer_at(cairn_buffer_address(outs[7].buffer)), outs[7].buffer);
    /* The pager, if this starts it, must find every buffer. */
    OK(cairn_buffer_demote(outs[GRAPHS / 2].buffer, CAIRN_DISK, NULL));
    for (int i = 0; i < GRAPHS; i++) {
        cairn_graph_destroy(graphs[i]);
        CLOSE(&outs[i], ((const double[]){1 + i}), 0);
        cairn_buffer_free(outs[i].buffer);
    }
    OK(cairn_memory_empty_cache());
    assert_int_equal(reserved_bytes(), before);
}

MAIN(CASE(capture_runs_nothing_and_each_replay_runs_it_all), CASE(beginning_refuses_in_order),
     CASE(what_cannot_be_captured_is_refused_and_the_capture_goes_on),
     CASE(the_mode_says_which_threads_may_synchronize),
     CASE(side_streams_must_lead_back_to_the_first),
     CASE(an_input_that_is_freed_lasts_until_the_graph_is_reset),
     CASE(a_captures_buffer_that_another_stream_fills_is_no_temporary),
     CASE(a_failure_in_a_replay_spoils_only_what_depends_on_it),
     CASE(a_host_call_runs_at_each_replay_and_its_context_lasts_until_reset),
     CASE(a_replay_takes_its_key_when_it_is_queued), CASE(threads_capture_and_replay_in_one_pool),
     CASE(tiny_graphs_share_segments_and_give_them_back))
