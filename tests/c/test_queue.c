/* Queue modes, streams and events. A gate holds a stream up, so that nothing rests on timing. */
#include <pthread.h>
#include <time.h>

#include "cairn/private_sanitizer.h"
#include "stream/queue.h"
#include "support.h"

static cairn_status add_to(cairn_stream *on, const cairn_tensor *total, cairn_value amount) {
    return cairn_map(on, CAIRN_ADD, total, (cairn_value[]){cairn_tensor_value(total), amount}, 2);
}

static cairn_tensor zero_counters(int64_t count) {
    return holding(zeros(count), CAIRN_INT64, SHAPE(count));
}

static bool is_idle(cairn_stream *asked) {
    bool idle = false;
    OK(cairn_stream_query(asked, &idle));
    return idle;
}

static void pause_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
}

static const char *note_thread(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count;
    *(pthread_t *)context = pthread_self();
    return NULL;
}

TEST(only_mode_zero_runs_on_the_calling_thread) {
    for (int mode = 0; mode <= 2; mode++) {
        pthread_t runner;
        OK(cairn_set_queue_mode(mode));
        OK(cairn_host_call(stream, "note", NULL, 0, note_thread, &runner));
        while (!is_idle(stream))
            sched_yield();
        assert_int_equal(pthread_equal(runner, pthread_self()) != 0, mode == 0);
    }
}

TEST(mode_two_takes_workspace_on_the_queues_thread) {
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(64, 64));
    cairn_tensor y = empty(CAIRN_FLOAT32, SHAPE(64, 64));
    for (int mode = 1; mode <= 2; mode++) {
        gate held;
        OK(cairn_set_queue_mode(mode));
        OK(cairn_memory_empty_cache());
        int64_t before = cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES).current;
        gate_close(&held, stream);
        OK(cairn_matmul(stream, &y, &x, &x, NULL, 1, 0));
        bool taken_by_caller =
            cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES).current > before;
        gate_open(&held);
        OK(cairn_stream_synchronize(stream));
        assert_int_equal(taken_by_caller, mode == 1);
        assert_true(cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES).current > before);
    }
}

typedef struct worker {
    pthread_t thread;
    cairn_stream *stream;
    cairn_tensor total;
    atomic_int launched;
    int rounds;
    bool failed;
} worker;

static void *launch_adds(void *context) {
    worker *self = context;
    for (int i = 0; i < self->rounds; i++) {
        self->failed |= add_to(self->stream, &self->total, cairn_integer_value(1)) != CAIRN_OK;
        atomic_fetch_add(&self->launched, 1);
    }
    return NULL;
}

TEST(a_full_ring_blocks_the_caller) {
    worker caller = {.stream = stream, .total = zero_counters(1), .rounds = 5000};
    gate held;
    gate_close(&held, stream);
    pthread_create(&caller.thread, NULL, launch_adds, &caller);
    while (atomic_load(&caller.launched) < CAIRN_RING_CAPACITY - 1)
        sched_yield();
    pause_briefly();
    int launched = atomic_load(&caller.launched);
    gate_open(&held);
    pthread_join(caller.thread, NULL);
    assert_int_equal(launched, CAIRN_RING_CAPACITY - 1); /* the gate has one slot */
    assert_false(caller.failed);
    CLOSE(&caller.total, (const double[]){5000}, 0);
}

TEST(a_short_op_runs_in_its_call_only_if_the_queue_is_idle) {
    cairn_tensor total = zero_counters(8);
    const int64_t *values = (const int64_t *)cairn_view_data(&total);
    OK(cairn_set_queue_mode(1));
    OK(cairn_synchronize());
    OK(add_to(stream, &total, cairn_integer_value(1)));
    assert_int_equal(values[7], 1);
    gate held;
    gate_close(&held, stream);
    OK(add_to(stream, &total, cairn_integer_value(1)));
    int64_t behind_the_gate = values[7];
    gate_open(&held);
    assert_int_equal(behind_the_gate, 1);
    assert_true(values_of(&total)[7] == 2);
}

/* x = 3 x + i wraps round, and any two steps out of order give another result. */
static cairn_status chain_step(const worker *self, int i, cairn_event *event) {
    cairn_tensor tripled;
    CAIRN_TRY(cairn_set_queue_mode(i / 7 % 3));
    CAIRN_TRY(cairn_tensor_allocate(self->stream, CAIRN_INT64, 1, self->total.shape, &tripled));
    CAIRN_TRY(cairn_map(self->stream, CAIRN_MUL, &tripled,
                        (cairn_value[]){cairn_tensor_value(&self->total), cairn_integer_value(3)},
                        2));
    CAIRN_TRY(cairn_map(self->stream, CAIRN_ADD, &self->total,
                        (cairn_value[]){cairn_tensor_value(&tripled), cairn_integer_value(i)}, 2));
    cairn_buffer_free(tripled.buffer);
    if (i % 50 == 0)
        CAIRN_TRY(cairn_event_record(event, self->stream));
    if (i % 130 == 0)
        CAIRN_TRY(cairn_event_synchronize(event));
    if (i % 170 == 0)
        CAIRN_TRY(cairn_stream_wait_event(stream, event));
    return i % 400 == 0 ? cairn_memory_empty_cache() : CAIRN_OK;
}

static void *run_chain(void *context) {
    worker *self = context;
    cairn_event *event = NULL;
    self->failed = cairn_event_create(true, &event) != CAIRN_OK;
    for (int i = 0; i < self->rounds; i++)
        self->failed |= chain_step(self, i, event) != CAIRN_OK;
    cairn_event_destroy(event);
    return NULL;
}

TEST(order_holds_while_every_thread_switches_modes) {
    enum { THREADS = 4, ROUNDS = 1200 };
    worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] =
            (worker){.stream = stream, .total = zero_counters(i % 2 ? 70000 : 3), .rounds = ROUNDS};
        if (i >= 2)
            OK(cairn_stream_create(&workers[i].stream));
    }
    for (int i = 0; i < THREADS; i++)
        pthread_create(&workers[i].thread, NULL, run_chain, &workers[i]);
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    uint64_t wanted = 0;
    for (uint64_t i = 0; i < ROUNDS; i++)
        wanted = 3 * wanted + i;
    for (int i = 0; i < THREADS; i++) {
        uint64_t got = 0;
        cairn_tensor last = sliced(workers[i].total, 0, workers[i].total.shape[0] - 1, 1);
        assert_false(workers[i].failed);
        OK(cairn_tensor_read(workers[i].stream, &last, &got, sizeof got));
        assert_int_equal(got, wanted);
        if (i >= 2)
            OK(cairn_stream_destroy(workers[i].stream));
    }
}

TEST(a_streams_first_op_waits_for_the_device) {
    cairn_tensor x = zero_counters(1);
    cairn_tensor seen = zero_counters(1);
    cairn_stream *side = NULL;
    gate held;
    OK(cairn_stream_create(&side));
    gate_close(&held, stream);
    OK(add_to(stream, &x, cairn_integer_value(5)));
    const bool was_sanitizing = cairn_sanitizer_is_on();
    cairn_sanitizer_switch(false); /* on a card this is a race */
    OK(add_to(side, &seen, cairn_tensor_value(&x)));
    cairn_sanitizer_switch(was_sanitizing);
    pause_briefly();
    bool ran_early = is_idle(side);
    gate_open(&held);
    OK(cairn_stream_destroy(side));
    assert_false(ran_early);
    CLOSE(&seen, (const double[]){5}, 0);
}

TEST(streams_overtake_only_with_rings_of_their_own) {
    cairn_tensor x = zero_counters(1);
    cairn_stream *side = NULL;
    gate held;
    OK(cairn_stream_create(&side));
    OK(add_to(side, &x, cairn_integer_value(1)));
    gate_close(&held, stream);
    OK(add_to(side, &x, cairn_integer_value(1)));
    if (has_ring_per_stream())
        OK(cairn_stream_synchronize(side));
    pause_briefly();
    bool overtook = is_idle(side);
    gate_open(&held);
    OK(cairn_stream_destroy(side));
    OK(cairn_stream_synchronize(stream));
    assert_int_equal(overtook, has_ring_per_stream());
}

TEST(a_wait_is_for_the_record_that_it_saw) {
    cairn_tensor x = zero_counters(1);
    cairn_tensor seen = zero_counters(1);
    cairn_stream *side = NULL;
    cairn_event *event = NULL;
    gate held;
    bool done = true;
    OK(cairn_stream_create(&side));
    OK(cairn_event_create(false, &event));
    OK(add_to(side, &seen, cairn_integer_value(0)));
    gate_close(&held, stream);
    OK(add_to(stream, &x, cairn_integer_value(5)));
    OK(cairn_event_record(event, stream));
    OK(cairn_event_query(event, &done));
    OK(cairn_stream_wait_event(side, event));
    OK(cairn_event_record(event, side));
    cairn_event_destroy(event);
    OK(add_to(side, &seen, cairn_tensor_value(&x)));
    pause_briefly();
    gate_open(&held);
    OK(cairn_stream_destroy(side));
    assert_false(done);
    CLOSE(&seen, (const double[]){5}, 0);
}

TEST(events_time_the_work_and_not_the_calls) {
    cairn_event *events[2] = {NULL, NULL};
    double milliseconds = 0;
    gate held;
    OK(cairn_event_create(true, &events[0]));
    OK(cairn_event_create(true, &events[1]));
    OK(cairn_event_record(events[0], stream));
    gate_close(&held, stream);
    OK(cairn_event_record(events[1], stream));
    FAILS(cairn_event_elapsed(events[0], events[1], &milliseconds), CAIRN_BAD_STATE, "synchronize");
    pause_briefly();
    gate_open(&held);
    OK(cairn_event_synchronize(events[1]));
    OK(cairn_event_elapsed(events[0], events[1], &milliseconds));
    assert_true(milliseconds >= 20);
    cairn_event_destroy(events[0]);
    cairn_event_destroy(events[1]);
}

MAIN(CASE(only_mode_zero_runs_on_the_calling_thread),
     CASE(mode_two_takes_workspace_on_the_queues_thread), CASE(a_full_ring_blocks_the_caller),
     CASE(a_short_op_runs_in_its_call_only_if_the_queue_is_idle),
     CASE(order_holds_while_every_thread_switches_modes),
     CASE(a_streams_first_op_waits_for_the_device),
     CASE(streams_overtake_only_with_rings_of_their_own),
     CASE(a_wait_is_for_the_record_that_it_saw), CASE(events_time_the_work_and_not_the_calls))
