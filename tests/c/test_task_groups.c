/* Task groups, their updates, and streams that external events hold. */
#include <pthread.h>

#include "cairn/private_updates.h"
#include "support.h"

static cairn_stream *side;
static cairn_graph *graph;
static cairn_external_event *event;
static cairn_task_group *group;

static int start(void **state) {
    start_test(state);
    OK(cairn_stream_create(&side));
    OK(cairn_graph_create(&graph));
    OK(cairn_external_event_create(&event));
    group = NULL;
    return 0;
}

static int end(void **state) {
    cairn_graph_destroy(graph);
    cairn_task_group_release(group);
    cairn_external_event_destroy(event);
    OK(cairn_stream_destroy(side));
    return end_test(state);
}

#undef CASE
#define CASE(name) cmocka_unit_test_setup_teardown(name, start, end)
#define NOT_NOW(call, text) FAILS(call, CAIRN_BAD_STATE, text)
#define ACT(on, action) OK(cairn_external_event_submit(on, CAIRN_EVENT_##action, event))
#define HOLDS(tensor, value) CLOSE(&(tensor), ((const double[]){value}), 0)

static cairn_tensor scalar(double value) {
    return holding(&value, CAIRN_FLOAT64, SHAPE(1));
}

static cairn_status apply(cairn_stream *on, cairn_function function, const cairn_tensor *out,
                          const cairn_tensor *x, double y) {
    return cairn_map(on, function, out, (cairn_value[]){cairn_tensor_value(x), cairn_real_value(y)},
                     2);
}

static bool is_idle(cairn_stream *on) {
    bool idle = false;
    OK(cairn_stream_query(on, &idle));
    return idle;
}

/* x = (x + 1) + (x + the group's number). The first sum's buffer is freed during the capture. */
static void capture_step(const cairn_tensor *x, const cairn_tensor *y) {
    cairn_tensor sum;
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    OK(cairn_tensor_allocate(side, CAIRN_FLOAT64, SHAPE(1), &sum));
    OK(apply(side, CAIRN_ADD, &sum, x, 1));
    ACT(side, WAIT);
    ACT(side, RESET);
    OK(cairn_task_group_begin(side));
    OK(apply(side, CAIRN_ADD, y, x, 0));
    OK(cairn_task_group_end(side, &group));
    OK(cairn_map(side, CAIRN_ADD, x,
                 (cairn_value[]){cairn_tensor_value(y), cairn_tensor_value(&sum)}, 2));
    cairn_buffer_free(sum.buffer);
    OK(cairn_graph_end(graph, side));
}

static void update(const cairn_tensor *x, const cairn_tensor *y, double number) {
    OK(cairn_task_update_begin(side, group));
    OK(apply(side, CAIRN_ADD, y, x, number));
    OK(cairn_task_update_end(side));
    ACT(side, RECORD);
}

TEST(an_update_may_come_before_or_after_its_replay) {
    const cairn_tensor x = scalar(0);
    const cairn_tensor y = scalar(0);
    double expected = 0;
    capture_step(&x, &y);
    for (int step = 0; step < 12; step++) {
        OK(cairn_set_queue_mode(step % 3));
        if (step % 2 == 0)
            update(&x, &y, step);
        OK(cairn_graph_replay(graph, stream));
        if (step % 2 == 1) {
            assert_false(is_idle(stream));
            update(&x, &y, step);
        }
        expected = 2 * expected + 1 + step;
    }
    HOLDS(x, expected);
}

TEST(a_queued_replay_keeps_the_ops_that_it_reached) {
    const cairn_tensor x = scalar(0);
    const cairn_tensor y = scalar(0);
    gate busy;
    capture_step(&x, &y);
    gate_close(&busy, stream);
    for (int step = 1; step <= 3; step++) {
        OK(cairn_graph_replay(graph, stream));
        update(&x, &y, 10 * step);
    }
    gate_open(&busy);
    HOLDS(x, ((11 * 2) + 21) * 2 + 31);
}

TEST(a_held_stream_keeps_its_work_and_its_memory_while_others_go_on) {
    const cairn_tensor x = scalar(1);
    const cairn_tensor y = scalar(0);
    const cairn_tensor z = scalar(0);
    cairn_tensor brief;
    cairn_event *after = NULL;
    cairn_stream *third = NULL;
    bool done = true;
    OK(cairn_event_create(false, &after));
    OK(cairn_stream_create(&third));
    OK(cairn_tensor_allocate(stream, CAIRN_FLOAT64, SHAPE(1), &brief));
    ACT(stream, WAIT);
    OK(apply(stream, CAIRN_MUL, &brief, &x, 3));
    OK(apply(stream, CAIRN_ADD, &y, &brief, 1));
    cairn_buffer_free(brief.buffer);
    OK(cairn_memory_empty_cache());
    OK(cairn_event_record(after, stream));
    OK(cairn_stream_wait_event(third, after));
    OK(apply(third, CAIRN_MUL, &z, &y, 2));
    OK(apply(side, CAIRN_ADD, &x, &x, 4));
    OK(cairn_stream_synchronize(side));
    OK(cairn_event_query(after, &done));
    assert_false(done || is_idle(stream) || is_idle(third));
    ACT(side, RECORD);
    OK(cairn_event_synchronize(after));
    cairn_event_destroy(after);
    OK(cairn_stream_destroy(third));
    HOLDS(z, 32);
}

enum { TURNS = 200 };

static void *update_in_turn(void *tensors) {
    const cairn_tensor *own = tensors;
    update(&own[0], &own[1], -1);
    return NULL;
}

TEST(another_thread_may_update_while_this_one_replays_and_waits) {
    cairn_tensor own[] = {scalar(0x1p-200), scalar(0)};
    capture_step(&own[0], &own[1]);
    for (int turn = 0; turn < TURNS; turn++) {
        pthread_t thread;
        pthread_create(&thread, NULL, update_in_turn, own);
        OK(cairn_graph_replay(graph, stream));
        OK(cairn_stream_synchronize(stream));
        HOLDS(own[1], -1);
        pthread_join(thread, NULL);
    }
}

static bool interrupts(void) {
    return true;
}

TEST(a_wait_that_nothing_will_end_is_an_error_and_loses_nothing) {
    const cairn_tensor x = scalar(0);
    const cairn_tensor y = scalar(0);
    capture_step(&x, &y);
    OK(cairn_graph_replay(graph, stream));
    NOT_NOW(cairn_graph_reset(graph), "waits for an ExternalEvent");
    cairn_set_interrupt_check(interrupts);
    FAILS(cairn_stream_synchronize(stream), CAIRN_INTERRUPTED, "interrupted");
    cairn_set_interrupt_check(NULL);
    cairn_graph_destroy(graph);
    cairn_external_event_destroy(event);
    event = NULL;
    NOT_NOW(cairn_stream_synchronize(stream), "deleted with no record");
    HOLDS(x, 1);
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_reset(graph));
    NOT_NOW(cairn_task_update_begin(side, group), "reset or deleted");
}

TEST(calls_out_of_turn_are_refused) {
    const cairn_tensor x = scalar(0);
    NOT_NOW(cairn_task_group_begin(side), "is capturing");
    NOT_NOW(cairn_task_update_end(side), "no update open");
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    NOT_NOW(cairn_task_group_end(side, &group), "no task group is open");
    OK(cairn_task_group_begin(side));
    NOT_NOW(cairn_task_group_begin(side), "open already");
    NOT_NOW(cairn_external_event_submit(side, CAIRN_EVENT_WAIT, event), "inside a task group");
    OK(apply(side, CAIRN_ADD, &x, &x, 1));
    OK(cairn_task_group_end(side, &group));
    NOT_NOW(cairn_task_update_begin(stream, group), "still being captured");
    OK(cairn_graph_end(graph, side));
    OK(cairn_task_update_begin(side, group));
    NOT_NOW(cairn_task_update_begin(side, group), "still open");
    NOT_NOW(cairn_task_update_end(side), "no op was launched");
    OK(cairn_task_update_begin(side, group));
    OK(apply(side, CAIRN_ADD, &x, &x, 5));
    cairn_task_update_cancel();
    OK(cairn_graph_replay(graph, stream));
    HOLDS(x, 1);
    OK(cairn_graph_reset(graph));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    OK(cairn_task_group_begin(side));
    NOT_NOW(cairn_graph_end(graph, side), "inside a task group");
}

MAIN(CASE(an_update_may_come_before_or_after_its_replay),
     CASE(a_queued_replay_keeps_the_ops_that_it_reached),
     CASE(a_held_stream_keeps_its_work_and_its_memory_while_others_go_on),
     CASE(another_thread_may_update_while_this_one_replays_and_waits),
     CASE(a_wait_that_nothing_will_end_is_an_error_and_loses_nothing),
     CASE(calls_out_of_turn_are_refused))
