/* Long runs leave the process as they found it. `make test` runs a hundredth of each. */
#include <dirent.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "every_opcode.h"
#include "support.h"

/* The ring keeps as many spare tasks as were ever in flight, so warming up fills it with
 * larger ones than any that follow. */
enum { RING = 4096, HEAP_SLACK = 64 << 10, RESIDENT_SLACK = 3 << 20 };

typedef struct census {
    int64_t heap, resident, reserved, mappings, threads, descriptors;
} census;

static cairn_stream *side;
static cairn_graph *graph;
static cairn_event *event;
static cairn_tensor tally, weight;

static census take_census(void) {
    char line[PATH_MAX + 128];
    OK(cairn_synchronize());
    values_of(&tally); /* a call that runs its op itself first clears the finished tasks */
    census now = {.reserved = cairn_memory_gauge(CAIRN_ALL_DEVICES, CAIRN_RESERVED_BYTES).current,
                  .threads = entries_in("/proc/self/task"),
                  .descriptors = entries_in("/proc/self/fd")};
    FILE *file = fopen("/proc/self/smaps", "re");
    while (file && fgets(line, sizeof line, file)) {
        bool is_size = strncmp(line, "Rss:", 4) == 0;
        now.mappings += is_size;
        now.resident += is_size ? strtol(line + 4, NULL, 10) << 10 : 0;
    }
    assert_true(file && fclose(file) == 0);
    now.heap = (int64_t)(mallinfo2().uordblks + mallinfo2().hblkhd);
    return now;
}

/* Three ops, a temporary and an event. It adds 1 to the tally. */
static void launch(cairn_stream *on) {
    cairn_tensor made;
    OK(cairn_tensor_allocate(on, CAIRN_FLOAT32, SHAPE(2, 300), &made));
    OK(cairn_uniform(on, generator, &made, 1, 2));
    OK(cairn_map(on, CAIRN_FLOOR, &made, (cairn_value[]){cairn_tensor_value(&made)}, 1));
    OK(cairn_map(on, CAIRN_ADD, &tally,
                 (cairn_value[]){cairn_tensor_value(&tally), cairn_tensor_value(&made)}, 2));
    OK(cairn_event_record(event, on));
    cairn_buffer_free(made.buffer);
}

static void queue_ops(void) {
    launch(side);
}

static void replay(void) {
    OK(cairn_graph_replay(graph, side));
}

static void capture(void) {
    OK(cairn_graph_reset(graph));
    OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
    launch(side);
    cairn_tensor product;
    OK(cairn_tensor_allocate(side, CAIRN_FLOAT32, SHAPE(32, 32), &product));
    OK(cairn_matmul(side, &product, &weight, &weight, NULL, 0, 0));
    OK(cairn_copy(side, &weight, &product));
    cairn_buffer_free(product.buffer);
    OK(cairn_graph_end(graph, side));
}

static void capture_and_replay(void) {
    capture();
    replay();
}

static const char *do_nothing(const cairn_operand *operands, int count, void *context) {
    (void)operands, (void)count, (void)context;
    return NULL;
}

static void fill_the_ring(void) {
    cairn_operand many[32];
    for (int i = 0; i < CAIRN_LENGTH(many); i++)
        many[i] = (cairn_operand){weight, CAIRN_READ};
    gate held;
    gate_close(&held, side);
    for (int i = 0; i < RING - 1; i++)
        OK(cairn_host_call(side, "nothing", many, CAIRN_LENGTH(many), do_nothing, NULL));
    gate_open(&held);
    OK(cairn_synchronize());
}

static void soak(const char *name, void (*once)(void), int64_t times) {
    enum { WARM_UPS = 10 };
    tally = holding(zeros(600), CAIRN_FLOAT64, SHAPE(2, 300));
    weight = normal(CAIRN_FLOAT32, SHAPE(32, 32));
    normal(CAIRN_FLOAT32, SHAPE(1 << 18)); /* which starts the thread pool */
    OK(cairn_stream_create(&side));
    OK(cairn_graph_create(&graph));
    OK(cairn_event_create(true, &event));
    capture();
    fill_the_ring();
    for (int i = 0; i < WARM_UPS; i++)
        once();
    const census before = take_census();
    times = quick_or_soak(times / 100, times);
    for (int64_t i = 0; i < times; i++)
        once();
    const census after = take_census();
    printf("%s, %ld times: the heap grew by %ld bytes, and resident memory by %ld\n", name,
           (long)times, (long)(after.heap - before.heap), (long)(after.resident - before.resident));
    assert_true(after.heap <= before.heap + HEAP_SLACK);
    assert_true(after.resident <= before.resident + RESIDENT_SLACK);
    assert_int_equal(after.reserved, before.reserved);
    assert_in_range(after.mappings, 1, before.mappings + 2); /* a thread may take an arena late */
    assert_int_equal(after.threads, before.threads);
    assert_int_equal(after.descriptors, before.descriptors);
    assert_true(values_of(&tally)[599] == (double)(times + WARM_UPS));
    cairn_graph_destroy(graph);
    cairn_event_destroy(event);
    OK(cairn_stream_destroy(side));
}

TEST(ten_million_queued_ops) {
    soak("three ops", queue_ops, 3333334);
}

TEST(a_hundred_thousand_replays) {
    soak("a replay", replay, 100000);
}

TEST(a_thousand_captures_and_resets) {
    soak("a capture", capture_and_replay, 1000);
}

static samples all;
static cairn_tensor sample_x, sample_y;

static void launch_every_opcode(void) {
    all.stream = side;
    OK(run_every_opcode(&all, &sample_y, &sample_x));
    launch(side);
}

/* The first call captures, which the warm-up covers. */
static void replay_every_opcode(void) {
    if (all.stream != side) {
        OK(cairn_graph_reset(graph));
        OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
        launch_every_opcode();
        OK(cairn_graph_end(graph, side));
    }
    replay();
}

static void soak_every_opcode(const char *name, void (*once)(void)) {
    sample_x = normal(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    sample_y = empty(CAIRN_FLOAT32, SHAPE(SAMPLE_ROWS, SAMPLE_WIDTH));
    OK(begin_samples(&all, stream));
    OK(run_every_opcode(&all, &sample_y, &sample_x));
    const double *first = values_of(&sample_y);
    OK(cairn_fill(stream, &sample_y, cairn_integer_value(0)));
    OK(cairn_synchronize());
    soak(name, once, 50000);
    CLOSE(&sample_y, first, 0);
    end_samples(&all);
}

TEST(every_opcode_queued_again_and_again) {
    soak_every_opcode("every opcode", launch_every_opcode);
}

TEST(every_opcode_replayed_again_and_again) {
    soak_every_opcode("a replay of every opcode", replay_every_opcode);
}

static long switches(void) {
    struct rusage used;
    getrusage(RUSAGE_SELF, &used);
    return used.ru_nvcsw + used.ru_nivcsw;
}

/* A thread that is asleep and never switched to has used nothing. */
static bool do_others_sleep(void) {
    char path[64];
    char line[256];
    int awake = 0;
    DIR *threads = opendir("/proc/self/task");
    for (const struct dirent *entry = NULL; threads && (entry = readdir(threads)) != NULL;) {
        snprintf(path, sizeof path, "/proc/self/task/%.16s/stat", entry->d_name);
        FILE *file = entry->d_name[0] == '.' ? NULL : fopen(path, "re");
        awake += file && fgets(line, sizeof line, file) && !strstr(line, ") S ");
        if (file)
            fclose(file);
    }
    if (threads)
        closedir(threads);
    return awake == 1;
}

TEST(an_idle_device_sleeps) {
    CONFIGURE({"ram", "8M"});
    for (int i = 0; i < 4; i++)
        normal(CAIRN_FLOAT32, SHAPE(1 << 20));
    OK(cairn_synchronize());
    assert_true(entries_in("/proc/self/task") >= 6); /* this, the queue's, a worker, I/O threads */
    bool is_still = false;
    for (int tries = 0; tries < 50 && !is_still; tries++) {
        bool slept = do_others_sleep();
        long before = switches();
        usleep((useconds_t)quick_or_soak(200000, 5000000));
        is_still = slept && switches() == before + 1 && do_others_sleep();
    }
    assert_true(is_still);
}

MAIN(CASE(ten_million_queued_ops), CASE(a_hundred_thousand_replays),
     CASE(a_thousand_captures_and_resets), CASE(every_opcode_queued_again_and_again),
     CASE(every_opcode_replayed_again_and_again), PLACED(an_idle_device_sleeps))
