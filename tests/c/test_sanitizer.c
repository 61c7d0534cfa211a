/* The stream sanitizer, which TORCH_NPU_SANITIZER=1 has turned on. */
#include <stdio.h>
#include <stdlib.h>

#include "base/heap.h"
#include "sanitizer/history.h"
#include "support.h"

#define RACE(call, text) FAILS(call, CAIRN_BAD_STATE, text)

static cairn_stream *side, *third;
static cairn_event *event;

static int start_with_streams(void **state) {
    start_test(state);
    OK(cairn_stream_create(&side));
    OK(cairn_stream_create(&third));
    OK(cairn_event_create(false, &event));
    return 0;
}

static int end_with_streams(void **state) {
    cairn_event_destroy(event);
    OK(cairn_stream_destroy(side));
    OK(cairn_stream_destroy(third));
    return end_test(state);
}

#define STREAMS(name) cmocka_unit_test_setup_teardown(name, start_with_streams, end_with_streams)

static void wait_for(cairn_stream *later, cairn_stream *earlier) {
    OK(cairn_event_record(event, earlier));
    OK(cairn_stream_wait_event(later, event));
}

static cairn_status fill(cairn_stream *on, cairn_tensor tensor, int value) {
    return cairn_fill(on, &tensor, cairn_integer_value(value));
}

static const char *do_nothing(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count, (void)context;
    return NULL;
}

static cairn_status look_at(cairn_stream *on, cairn_tensor tensor) {
    return cairn_host_call(on, "look", &(cairn_operand){tensor, CAIRN_READ}, 1, do_nothing, NULL);
}

/* With no use pending. */
static cairn_tensor settled(int rank, const int64_t *shape) {
    cairn_tensor tensor = empty(CAIRN_FLOAT32, rank, shape);
    OK(fill(stream, tensor, 0));
    OK(cairn_synchronize());
    return tensor;
}

TEST(a_refused_op_has_not_run_and_can_follow_a_wait) {
    cairn_tensor x = settled(SHAPE(2));
    char named[64];
    OK(fill(stream, x, 1));
    snprintf(named, sizeof named, "fill writes it on stream %p", (void *)side);
    RACE(fill(side, x, 2), named);
    RACE(look_at(side, x), "Earlier, fill wrote it on stream 0");
    OK(cairn_synchronize());
    CLOSE(&x, ((double[]){1, 1}), 0);
    OK(fill(stream, x, 3));
    wait_for(side, stream);
    OK(fill(side, x, 2));
    wait_for(stream, side);
    CLOSE(&x, ((double[]){2, 2}), 0);
}

TEST(queries_and_blocking_calls_order_the_host) {
    cairn_tensor x = settled(SHAPE(2));
    cairn_tensor other = settled(SHAPE(2));
    cairn_operand read = {x, CAIRN_READ};
    float values[2];
    bool is_done = false;
    gate held;
    gate_close(&held, side);
    OK(fill(side, x, 1));
    OK(cairn_event_record(event, side));
    OK(cairn_stream_query(side, &is_done));
    OK(cairn_event_query(event, &is_done));
    RACE(cairn_tensor_read(stream, &x, values, sizeof values), "data race");
    RACE(cairn_host_begin(stream, &read, 1), "the host's access reads it");
    gate_open(&held);
    while (!is_done)
        OK(cairn_event_query(event, &is_done));
    OK(fill(stream, x, 2));
    for (is_done = false; !is_done;)
        OK(cairn_stream_query(stream, &is_done));
    OK(fill(side, x, 3));
    OK(cairn_tensor_read(side, &other, values, sizeof values));
    OK(fill(third, x, 4));
    OK(cairn_tensor_write(third, &other, values, sizeof values));
    CLOSE(&x, ((double[]){4, 4}), 0);
}

TEST(pinned_memory_is_followed_even_when_it_is_lent) {
    cairn_tensor x = settled(SHAPE(4));
    cairn_tensor y = settled(SHAPE(2));
    cairn_tensor host = cairn_view_dense(CAIRN_FLOAT32, SHAPE(4));
    OK(cairn_buffer_allocate_pinned(8 * sizeof(float), &host.buffer));
    float *values = cairn_buffer_address(host.buffer);
    memset(values, 0, 8 * sizeof(float));
    OK(cairn_copy(side, &host, &x));
    RACE(cairn_tensor_write(stream, &y, values + 3, 2 * sizeof(float)), "data race");
    OK(cairn_tensor_write(stream, &y, values + 4, 2 * sizeof(float)));
    cairn_buffer_free(host.buffer);
}

static cairn_tensor used_on_the_side(void) {
    cairn_tensor x;
    OK(cairn_synchronize());
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT32, SHAPE(1000), &x));
    OK(fill(stream, x, 1));
    wait_for(side, stream);
    OK(look_at(side, x));
    return x;
}

static cairn_status write_a_new_tensor(cairn_stream *owner, cairn_stream *writer, int64_t size) {
    cairn_tensor y;
    OK(cairn_tensor_allocate(owner, CAIRN_FLOAT32, SHAPE(size), &y));
    cairn_status status = fill(writer, y, 2);
    if (writer != owner)
        wait_for(owner, writer);
    cairn_buffer_free(y.buffer);
    return status;
}

TEST(a_missing_record_stream_is_found_when_the_memory_could_be_reused) {
    cairn_tensor older = settled(SHAPE(1000));
    cairn_buffer_free(used_on_the_side().buffer);
    OK(fill(stream, older, 1));
    OK(write_a_new_tensor(third, third, 1000));
    RACE(write_a_new_tensor(stream, stream, 10), "missing record_stream");
    assert_non_null(strstr(cairn_last_error(), "look read the freed one"));

    cairn_tensor x = used_on_the_side();
    OK(cairn_buffer_record_stream(x.buffer, third));
    cairn_buffer_free(x.buffer);
    RACE(write_a_new_tensor(stream, stream, 1000), "missing record_stream");
}

TEST(record_stream_or_a_wait_makes_reuse_safe) {
    for (int way = 0; way < 5; way++) {
        cairn_tensor x = used_on_the_side();
        if (way == 0)
            OK(cairn_buffer_record_stream(x.buffer, side));
        if (way == 1) {
            wait_for(third, side);
            OK(cairn_buffer_record_stream(x.buffer, third));
        }
        if (way == 2)
            wait_for(stream, side);
        cairn_buffer_free(x.buffer);
        if (way == 3)
            wait_for(stream, side);
        if (way == 4)
            OK(cairn_stream_synchronize(side));
        OK(write_a_new_tensor(stream, stream, 1000));
    }
}

TEST(a_new_tensor_is_not_ready_for_another_stream) {
    OK(cairn_memory_empty_cache());
    OK(write_a_new_tensor(third, third, 1000));
    RACE(write_a_new_tensor(third, side, 1000), "reused memory");
    wait_for(side, third);
    OK(write_a_new_tensor(third, side, 1000));
}

TEST(a_capture_and_its_replays_are_checked) {
    cairn_tensor x = settled(SHAPE(2, 2));
    cairn_tensor y = settled(SHAPE(2));
    cairn_tensor row = sliced(x, 0, 0, 1);
    cairn_graph *graph = NULL;
    OK(cairn_graph_create(&graph));
    OK(fill(stream, row, 1));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    wait_for(third, side);
    OK(look_at(third, y));
    OK(fill(side, row, 2));
    RACE(look_at(third, row), "fill, under capture, wrote it");
    wait_for(side, third);
    OK(cairn_graph_end(graph, side));

    OK(fill(stream, y, 1));
    RACE(cairn_graph_replay(graph, side), "look, in a graph's replay, reads it");
    wait_for(side, stream);
    OK(cairn_graph_replay(graph, side));
    OK(look_at(stream, y));
    OK(fill(stream, sliced(x, 0, 1, 1), 3));
    RACE(look_at(stream, x), "fill, in a graph's replay, wrote it");
    wait_for(stream, side);
    CLOSE(&x, ((double[]){2, 2, 3, 3}), 0);
    cairn_graph_destroy(graph);
}

TEST(a_traced_call_uses_its_arguments_where_they_are_shifted_to) {
    cairn_tensor x = settled(SHAPE(3, 16));
    cairn_tensor traced = settled(SHAPE(1, 16));
    cairn_graph *graph = NULL;
    OK(cairn_graph_create(&graph));
    OK(fill(stream, sliced(x, 0, 1, 1), 1));
    OK(cairn_graph_begin_trace(graph, side));
    OK(fill(side, traced, 2));
    OK(cairn_graph_end_trace(graph, &traced.buffer, 1));
    OK(cairn_graph_call(graph, side, &(cairn_binding){x.buffer, 0}, 1));
    RACE(cairn_graph_call(graph, side, &(cairn_binding){x.buffer, 64}, 1), "data race");
    OK(cairn_graph_call(graph, side, &(cairn_binding){x.buffer, 128}, 1));
    cairn_graph_destroy(graph);
}

static const char *run_nothing(const cairn_instance *instance) {
    (void)instance;
    return NULL;
}

static cairn_status dispatch_on(cairn_stream *on, cairn_tensor tensor) {
    static const cairn_dispatch_routine routine = {"routine", run_nothing, .nanoseconds = 1};
    return cairn_dispatch(on, &routine, (int32_t[]){1, 1, 1},
                          &(cairn_operand){tensor, CAIRN_READ_WRITE}, 1, NULL, 0);
}

TEST(a_dispatch_uses_its_views_and_not_their_gaps) {
    cairn_tensor x = settled(SHAPE(4, 4));
    OK(dispatch_on(stream, sliced(x, 1, 0, 2)));
    OK(dispatch_on(side, sliced(x, 1, 2, 2)));
    RACE(dispatch_on(side, sliced(x, 1, 1, 1)), "routine wrote it");
}

TEST(a_long_run_keeps_few_records_and_forgets_no_byte) {
    enum { COUNT = 6000 };
    cairn_tensor x = settled(SHAPE(COUNT, 2));
    cairn_tensor even = sliced(x, 1, 0, 1);
    for (int i = 0; i < COUNT; i++) {
        OK(fill(side, sliced(even, 0, i, 1), i));
        OK(cairn_event_record(event, side));
    }
    assert_true(x.buffer->block->history->count <= 256);
    OK(fill(stream, sliced(x, 1, 1, 1), 1));
    for (int i = 0; i < COUNT; i += 97)
        RACE(look_at(stream, sliced(x, 0, i, 1)), "data race");
    OK(cairn_stream_wait_event(stream, event));
    OK(look_at(stream, x));
}

/* The reference keeps every op, as a bit: its bytes, and the set of ops that come before it. */
enum { OPS = 64, BYTES = 64, STREAM_COUNT = 3 };

typedef struct reference {
    uint64_t before[STREAM_COUNT], before_event[2], before_host;
    uint64_t bytes[OPS], writers;
    int count;
} reference;

static cairn_tensor random_view(cairn_tensor base, uint64_t *bytes) {
    for (;;) {
        const int64_t size = 1 + random() % 2;
        cairn_tensor view = {base.buffer,
                             random() % (BYTES / size),
                             size == 1 ? CAIRN_UINT8 : CAIRN_INT16,
                             2,
                             {1 + random() % 3, 1 + random() % 3},
                             {random() % 25 - 12, random() % 8}};
        bool fits = true;
        *bytes = 0;
        for (int64_t i = 0; i < view.shape[0] * view.shape[1] * size; i++) {
            int64_t at = (view.offset + i / size / view.shape[1] * view.strides[0] +
                          i / size % view.shape[1] * view.strides[1]) *
                             size +
                         i % size;
            fits &= at >= 0 && at < BYTES;
            *bytes |= UINT64_C(1) << (at & (BYTES - 1));
        }
        view.offset += base.offset / size;
        if (fits)
            return view;
    }
}

/* Returns whether it races. */
static bool use_at_random(reference *known, cairn_stream *on, uint64_t *before, cairn_tensor base) {
    uint64_t bytes = 0;
    cairn_operand operand = {random_view(base, &bytes),
                             random() % 2 ? CAIRN_READ : CAIRN_READ_WRITE};
    const bool writes = operand.access & CAIRN_WRITE;
    bool races = false;
    for (int op = 0; op < known->count; op++)
        races |= !(*before >> op & 1) && (known->bytes[op] & bytes) &&
                 (writes || (known->writers >> op & 1));
    assert_int_equal(cairn_host_call(on, "use", &operand, 1, do_nothing, NULL),
                     races ? CAIRN_BAD_STATE : CAIRN_OK);
    if (!races) {
        known->bytes[known->count] = bytes;
        known->writers |= (uint64_t)writes << known->count;
        *before |= UINT64_C(1) << known->count++;
    }
    return races;
}

TEST(random_programs_race_exactly_where_a_plain_search_says) {
    cairn_stream *streams[STREAM_COUNT] = {stream, side, third};
    cairn_event *events[2] = {event};
    cairn_tensor base = empty(CAIRN_UINT8, SHAPE(BYTES));
    int races = 0;
    OK(cairn_event_create(false, &events[1]));
    srandom(1);
    for (int program = 0; program < 200; program++) {
        OK(cairn_synchronize());
        for (reference known = {0}; known.count < OPS;) {
            const long s = random() % STREAM_COUNT;
            const long e = random() % 2;
            const long step = random() % 40;
            known.before[s] |= known.before_host;
            if (step < 5) {
                OK(cairn_event_record(events[e], streams[s]));
                known.before_event[e] = known.before[s];
            } else if (step < 10) {
                OK(cairn_stream_wait_event(streams[s], events[e]));
                known.before[s] |= known.before_event[e];
            } else if (step < 12) {
                OK(step == 10 ? cairn_event_synchronize(events[e])
                              : cairn_stream_synchronize(streams[s]));
                known.before_host |= step == 10 ? known.before_event[e] : known.before[s];
            } else {
                races += use_at_random(&known, streams[s], &known.before[s], base);
            }
        }
    }
    assert_true(races > 1000);
    cairn_event_destroy(events[1]);
}

MAIN(STREAMS(a_refused_op_has_not_run_and_can_follow_a_wait),
     STREAMS(queries_and_blocking_calls_order_the_host),
     STREAMS(pinned_memory_is_followed_even_when_it_is_lent),
     STREAMS(a_missing_record_stream_is_found_when_the_memory_could_be_reused),
     STREAMS(record_stream_or_a_wait_makes_reuse_safe),
     STREAMS(a_new_tensor_is_not_ready_for_another_stream),
     STREAMS(a_capture_and_its_replays_are_checked),
     STREAMS(a_traced_call_uses_its_arguments_where_they_are_shifted_to),
     STREAMS(a_dispatch_uses_its_views_and_not_their_gaps),
     STREAMS(a_long_run_keeps_few_records_and_forgets_no_byte),
     STREAMS(random_programs_race_exactly_where_a_plain_search_says))
