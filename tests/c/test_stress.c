/* Many threads use everything at once. Each keeps a tensor whose value it knows, and checks it. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/process.h"
#include "every_opcode.h"
#include "support.h"

enum { THREADS = 6, SIDE = 96, ELEMENTS = SIDE * SIDE, LARGE = 600000 };

typedef struct user {
    pthread_t thread;
    unsigned seed;
    cairn_stream *streams[2];
    cairn_event *event;
    cairn_graph *graph;
    bool has_graph;
    cairn_tensor tally; /* every element holds `value` */
    float value;
    float read[ELEMENTS];
    char failure[2 * CAIRN_MESSAGE_SIZE];
} user;

enum { SWITCHES, CAPTURES, MOVES, PINS, KINDS };

static cairn_tensor identity, sample_x;
static samples all;
static float sample_y[SAMPLE_SIZE];
static atomic_int successes[KINDS];

static unsigned below(user *self, unsigned bound) {
    return (unsigned)rand_r(&self->seed) % bound;
}

/* Another thread's capture or mode rules some calls out, and a full budget some moves. */
static cairn_status unless_ruled_out(cairn_status status, int kind) {
    successes[kind] += status == CAIRN_OK;
    return status == CAIRN_BAD_STATE || status == CAIRN_REFUSED ? CAIRN_OK : status;
}

/* Adds 1 to the tally, through a temporary and a matmul with a tensor that all share. */
static cairn_status launch_step(user *self) {
    cairn_stream *own = self->streams[0];
    cairn_tensor sum;
    CAIRN_TRY(cairn_tensor_allocate(own, CAIRN_FLOAT32, SHAPE(SIDE, SIDE), &sum));
    const cairn_value pair[] = {cairn_tensor_value(&self->tally), cairn_real_value(1)};
    cairn_status status = cairn_map(own, CAIRN_ADD, &sum, pair, 2);
    if (status == CAIRN_OK)
        status = cairn_matmul(own, &self->tally, &sum, &identity, NULL, 1, 0);
    cairn_buffer_free(sum.buffer);
    return status;
}

static cairn_status step(user *self) {
    self->value++;
    return launch_step(self);
}

static cairn_status check(user *self) {
    CAIRN_TRY(cairn_tensor_read(self->streams[0], &self->tally, self->read, sizeof self->read));
    for (int i = 0; i < ELEMENTS; i++)
        CAIRN_REQUIRE(self->read[i] == self->value, "element %d is %g, not %g", i, self->read[i],
                      self->value);
    return CAIRN_OK;
}

static cairn_status change_streams(user *self) {
    cairn_stream *next = self->streams[1];
    CAIRN_TRY(cairn_event_record(self->event, self->streams[0]));
    CAIRN_TRY(cairn_stream_wait_event(next, self->event));
    self->streams[1] = self->streams[0];
    self->streams[0] = next;
    return CAIRN_OK;
}

static cairn_status renew_a_stream(user *self) {
    CAIRN_TRY(cairn_stream_destroy(self->streams[1]));
    CAIRN_TRY(cairn_stream_create(&self->streams[1]));
    return cairn_event_record(self->event, self->streams[0]);
}

static cairn_status switch_mode(user *self) {
    return unless_ruled_out(cairn_set_queue_mode((int)below(self, 3)), SWITCHES);
}

static cairn_status capture(user *self) {
    self->has_graph = false;
    CAIRN_TRY(cairn_graph_reset(self->graph));
    bool traces = below(self, 2);
    cairn_status status =
        traces ? cairn_graph_begin_trace(self->graph, self->streams[0])
               : cairn_graph_begin(self->graph, self->streams[0], 0, CAIRN_CAPTURE_THREAD_LOCAL);
    if (status != CAIRN_OK)
        return unless_ruled_out(status, CAPTURES);
    successes[CAPTURES]++;
    CAIRN_TRY(launch_step(self));
    self->has_graph = true;
    return traces ? cairn_graph_end_trace(self->graph, NULL, 0)
                  : cairn_graph_end(self->graph, self->streams[0]);
}

static cairn_status replay(user *self) {
    self->value += (float)self->has_graph;
    return self->has_graph ? cairn_graph_replay(self->graph, self->streams[0]) : CAIRN_OK;
}

static cairn_status move(user *self) {
    cairn_buffer *shared = below(self, 2) ? identity.buffer : all.made[below(self, all.made_count)];
    cairn_buffer *buffer = below(self, 2) ? self->tally.buffer : shared;
    cairn_tier tier = (cairn_tier)(CAIRN_RAM_HOT + below(self, 4 + CAIRN_HAVE_ZSTD));
    return unless_ruled_out(
        (below(self, 3) ? cairn_buffer_demote : cairn_buffer_promote)(buffer, tier, NULL), MOVES);
}

static cairn_status pin_for_a_step(user *self) {
    CAIRN_TRY(unless_ruled_out(cairn_buffer_pin(self->tally.buffer, NULL), PINS));
    CAIRN_TRY(step(self));
    return cairn_buffer_unpin(self->tally.buffer);
}

static cairn_status change_budget(user *self) {
    const cairn_setting budget = {"ram", below(self, 2) ? "48M" : NULL};
    return cairn_placement_configure(&budget, 1, NULL, NULL);
}

static cairn_status churn(user *self) {
    cairn_tensor large;
    CAIRN_TRY(cairn_tensor_allocate(self->streams[0], CAIRN_FLOAT64, SHAPE(1 + below(self, LARGE)),
                                    &large));
    cairn_status status = cairn_uniform(self->streams[0], generator, &large, 0, 1);
    cairn_buffer_free(large.buffer);
    return status;
}

/* All threads share the samples' weights. */
static cairn_status read_every_opcode(cairn_stream *on, float *read) {
    samples own = all;
    cairn_tensor y;
    own.stream = on;
    CAIRN_TRY(cairn_tensor_allocate(on, CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH), &y));
    cairn_status status = run_every_opcode(&own, &y, &sample_x);
    if (status == CAIRN_OK)
        status = cairn_tensor_read(on, &y, read, sizeof sample_y);
    cairn_buffer_free(y.buffer);
    return status;
}

static cairn_status check_every_opcode(user *self) {
    CAIRN_TRY(read_every_opcode(self->streams[0], self->read));
    for (int i = 0; i < SAMPLE_SIZE; i++)
        CAIRN_REQUIRE(self->read[i] == sample_y[i], "the samples' element %d is %g, not %g", i,
                      self->read[i], sample_y[i]);
    return CAIRN_OK;
}

static cairn_status wait_somehow(user *self) {
    bool is_done = false;
    CAIRN_TRY(cairn_event_query(self->event, &is_done));
    if (below(self, 2))
        return cairn_event_synchronize(self->event);
    return below(self, 4) ? cairn_synchronize() : cairn_memory_empty_cache();
}

static cairn_status (*const deeds[])(user *self) = {
    step,          step,    step,           replay,
    replay,        check,   change_streams, renew_a_stream,
    switch_mode,   capture, move,           pin_for_a_step,
    change_budget, churn,   wait_somehow,   check_every_opcode};

static cairn_status live(user *self) {
    CAIRN_TRY(cairn_stream_create(&self->streams[0]));
    CAIRN_TRY(cairn_stream_create(&self->streams[1]));
    CAIRN_TRY(cairn_event_create(below(self, 2), &self->event));
    CAIRN_TRY(cairn_graph_create(&self->graph));
    CAIRN_TRY(
        cairn_tensor_allocate(self->streams[0], CAIRN_FLOAT32, SHAPE(SIDE, SIDE), &self->tally));
    CAIRN_TRY(cairn_fill(self->streams[0], &self->tally, cairn_real_value(0)));
    for (int64_t left = quick_or_soak(120, 3000); left > 0; left--)
        CAIRN_TRY(deeds[below(self, CAIRN_LENGTH(deeds))](self));
    CAIRN_TRY(check(self));
    cairn_graph_destroy(self->graph);
    cairn_event_destroy(self->event);
    CAIRN_TRY(cairn_stream_destroy(self->streams[1]));
    cairn_buffer_free(self->tally.buffer);
    return cairn_stream_destroy(self->streams[0]);
}

static void *run_user(void *context) {
    user *self = context;
    if (live(self) != CAIRN_OK)
        snprintf(self->failure, sizeof self->failure, "failed: %s", cairn_last_error());
    return NULL;
}

TEST(threads_share_everything) {
    static user users[THREADS];
    double *diagonal = zeros(ELEMENTS);
    for (int i = 0; i < ELEMENTS; i += SIDE + 1)
        diagonal[i] = 1;
    identity = holding(diagonal, CAIRN_FLOAT32, SHAPE(SIDE, SIDE));
    sample_x = normal(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    OK(begin_samples(&all, stream));
    OK(read_every_opcode(stream, sample_y));
    for (unsigned i = 0; i < THREADS; i++) {
        users[i].seed = i + 1;
        assert_int_equal(pthread_create(&users[i].thread, NULL, run_user, &users[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(users[i].thread, NULL);
    for (int i = 0; i < THREADS; i++)
        assert_string_equal(users[i].failure, "");
    for (int kind = 0; kind < KINDS; kind++)
        assert_true(successes[kind] > 0);
    CLOSE(&identity, diagonal, 0);
    end_samples(&all);
}

static int checks;

static bool stop_at_the_second_check(void) {
    return ++checks == 2;
}

#define INTERRUPTED(call) (checks = 0, FAILS(call, CAIRN_INTERRUPTED, "interrupted"))

TEST(an_interrupted_wait_changes_nothing) {
    gate held;
    cairn_event *event = NULL;
    float read[4];
    cairn_generator_state drawn;
    cairn_tensor x = holding((double[]){1, 2, 3, 4}, CAIRN_FLOAT32, SHAPE(4));
    cairn_stream *side = NULL;
    OK(cairn_stream_create(&side));
    OK(cairn_event_create(false, &event));
    gate_close(&held, stream);
    OK(cairn_event_record(event, stream));
    assert_null(cairn_set_interrupt_check(stop_at_the_second_check));
    OK(cairn_stream_wait_event(side, event));
    INTERRUPTED(cairn_stream_synchronize(side));
    INTERRUPTED(cairn_stream_synchronize(stream));
    INTERRUPTED(cairn_event_synchronize(event));
    INTERRUPTED(cairn_synchronize());
    INTERRUPTED(cairn_tensor_read(stream, &x, read, sizeof read));
    INTERRUPTED(cairn_host_begin(stream, &(cairn_operand){x, CAIRN_READ}, 1));
    INTERRUPTED(cairn_buffer_demote(x.buffer, CAIRN_DISK, NULL));
    INTERRUPTED(cairn_memory_empty_cache());
    OK(cairn_set_queue_mode(0));
    INTERRUPTED(cairn_normal(stream, generator, &x, 0, 1));
    assert_true(cairn_set_interrupt_check(NULL) == stop_at_the_second_check);
    gate_open(&held);
    OK(cairn_generator_get(NULL, generator, &drawn));
    assert_int_equal(drawn.offset, 0);
    CLOSE(&x, ((double[]){1, 2, 3, 4}), 0);
    cairn_event_destroy(event);
    OK(cairn_stream_destroy(side));
}

static cairn_tensor cleared;
static gate held_up;

static bool clear_and_go_on(void) {
    if (checks++ == 0) {
        OK(cairn_uniform(stream, generator, &cleared, 1, 2));
        OK(cairn_fill(stream, &cleared, cairn_real_value(0)));
        gate_open(&held_up);
    }
    return false;
}

TEST(a_wait_covers_what_its_check_has_queued) {
    cleared = normal(CAIRN_FLOAT32, SHAPE(LARGE));
    const cairn_operand read = {cleared, CAIRN_READ};
    checks = 0;
    gate_close(&held_up, stream);
    cairn_set_interrupt_check(clear_and_go_on);
    OK(cairn_host_begin(stream, &read, 1));
    cairn_set_interrupt_check(NULL);
    assert_true(((const float *)cairn_view_data(&cleared))[LARGE - 1] == 0);
    OK(cairn_host_end("read", &read, 1, CAIRN_HOST_ACCESSED));
}

MAIN(CASE(a_wait_covers_what_its_check_has_queued), PLACED(threads_share_everything),
     CASE(an_interrupted_wait_changes_nothing))
