/* Random programs give the same bits eagerly, in an interpreted replay and in a compiled one, with
 * or without a RAM budget. CAIRN_TEST_SEEDS="first count" runs other programs. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "random_program.h"

/* A batch of programs is captured as one graph, so that they share a run of the compiler. */
enum { RUNS = 2, MAX_BATCH = 20 };

typedef struct batch {
    uint64_t first_seed;
    int count;
    bool is_large;
} batch;

/* One way to run a batch. The counts add up over all batches. */
typedef struct way {
    const char *name;
    const char *compiler; /* NULL for no graph */
    const char *budget;   /* NULL leaves it as it is */
    uint64_t launches, compiled_launches;
} way;

/* A hash of each live tensor, and last the generator's offset. */
typedef uint64_t digest[MAX_LIVE + 1];

static char usual_compiler[PATH_MAX];

/* A NaN's sign and payload do not count. */
static uint64_t hash_tensor(cairn_stream *on, const cairn_tensor *tensor, uint64_t hash) {
    size_t count = (size_t)cairn_view_count(tensor);
    bool real = cairn_dtype_is_float(tensor->dtype);
    cairn_word *words = malloc(count * sizeof *words);
    cairn_tensor wide =
        cairn_view_dense(real ? CAIRN_FLOAT64 : CAIRN_INT64, tensor->rank, tensor->shape);
    OK(cairn_buffer_wrap(words, count * sizeof *words, &wide.buffer));
    OK(cairn_copy(on, &wide, tensor));
    for (size_t k = 0; k < count; k++)
        hash = (hash ^ hash >> 29) * 1099511628211U +
               (real && isnan(words[k].real) ? 1 : (uint64_t)words[k].integer);
    cairn_buffer_free(wide.buffer);
    free(words);
    return hash;
}

static void add_to_digest(const program *own, digest out) {
    cairn_generator_state state;
    for (int i = 0; i < own->count; i++)
        out[i] = hash_tensor(own->on, &own->live[i], out[i]);
    OK(cairn_generator_get(NULL, own->generator, &state));
    out[MAX_LIVE] = state.offset;
}

static cairn_graph *capture(program *programs, int count, const char *compiler) {
    cairn_graph *graph = NULL;
    setenv("CAIRN_CC", compiler, 1);
    OK(cairn_graph_create(&graph));
    OK(cairn_graph_begin(graph, programs->on, 0, CAIRN_CAPTURE_GLOBAL));
    for (int i = 0; i < count; i++)
        launch_program(&programs[i]);
    OK(cairn_graph_end(graph, programs->on));
    return graph;
}

static void run_once(program *programs, int count, cairn_graph *graph, way *how) {
    OK(cairn_stream_synchronize(programs->on));
    uint64_t launches = cairn_count(CAIRN_COUNT_LAUNCHES);
    uint64_t compiled_launches = cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES);
    if (graph)
        OK(cairn_graph_replay(graph, programs->on));
    for (int i = 0; !graph && i < count; i++)
        launch_program(&programs[i]);
    OK(cairn_stream_synchronize(programs->on));
    how->launches += cairn_count(CAIRN_COUNT_LAUNCHES) - launches;
    how->compiled_launches += cairn_count(CAIRN_COUNT_COMPILED_LAUNCHES) - compiled_launches;
}

static void run(batch which, way *how, digest *digests) {
    static program programs[MAX_BATCH];
    cairn_stream *on = NULL;
    if (how->budget)
        CONFIGURE({"ram", how->budget});
    OK(cairn_stream_create(&on));
    for (int i = 0; i < which.count; i++)
        begin_program(&programs[i], on, which.first_seed + (uint64_t)i, which.is_large);
    cairn_graph *graph = how->compiler ? capture(programs, which.count, how->compiler) : NULL;
    for (int runs = 0; runs < (which.is_large ? 1 : RUNS); runs++) {
        run_once(programs, which.count, graph, how);
        for (int i = 0; i < which.count; i++)
            add_to_digest(&programs[i], digests[i]);
    }
    cairn_graph_destroy(graph);
    for (int i = 0; i < which.count; i++)
        end_program(&programs[i]);
    OK(cairn_stream_destroy(on));
}

static void compare_batch(batch which, way *ways, int way_count) {
    digest expected[MAX_BATCH] = {0};
    run(which, &ways[0], expected);
    for (way *how = ways + 1; how < ways + way_count; how++) {
        digest actual[MAX_BATCH] = {0};
        run(which, how, actual);
        for (int i = 0; i < which.count; i++)
            for (int k = 0; k <= MAX_LIVE; k++)
                if (actual[i][k] != expected[i][k])
                    fail_msg("seed %llu, in the batch from %llu: tensor %d differs in the %s",
                             (unsigned long long)which.first_seed + (unsigned)i,
                             (unsigned long long)which.first_seed, k, how->name);
    }
}

/* Checks each later way against the first. Gives the number of programs. */
static uint64_t compare(way *ways, int way_count, uint64_t usual_count, int batch_size,
                        bool is_large) {
    const char *given = getenv("CAIRN_TEST_SEEDS");
    char *rest = NULL;
    uint64_t first = given ? strtoull(given, &rest, 10) : 0;
    uint64_t count = given ? strtoull(rest, NULL, 10) : usual_count;
    for (uint64_t done = 0; done < count; done += (uint64_t)batch_size) {
        int size = (int)cairn_min(batch_size, (int64_t)(count - done));
        compare_batch((batch){first + done, size, is_large}, ways, way_count);
    }
    return count;
}

TEST(interpreted_replay_gives_eager_bits) {
    way ways[] = {{.name = "eager run"}, {.name = "interpreted replay", .compiler = "none"}};
    compare(ways, CAIRN_LENGTH(ways), 150, 1, false);
    assert_true(ways[1].launches > 0);
    assert_int_equal(ways[1].compiled_launches, 0);
}

TEST(compiled_replay_gives_eager_bits) {
    way ways[] = {{.name = "eager run"}, {.name = "compiled replay", .compiler = usual_compiler}};
    uint64_t programs = compare(ways, CAIRN_LENGTH(ways), 10, MAX_BATCH, false);
    assert_int_equal(ways[0].compiled_launches, 0);
    assert_true(ways[1].compiled_launches >= RUNS * programs);
}

/* Each tile counts as a launch, so more launches for the same ops show that some were tiled. */
TEST(tiles_give_the_bits_of_whole_ops) {
    enum { EAGER, REPLAY, TILED_EAGER, TILED_REPLAY };
    way ways[] = {
        [EAGER] = {.name = "eager run", .budget = "none"},
        [REPLAY] = {.name = "replay", .compiler = usual_compiler, .budget = "none"},
        [TILED_EAGER] = {.name = "tiled eager run", .budget = "24M"},
        [TILED_REPLAY] = {.name = "tiled replay", .compiler = usual_compiler, .budget = "24M"}};
    uint64_t stored = cairn_placement_count(CAIRN_BYTES_STORED);
    compare(ways, CAIRN_LENGTH(ways), 12, 1, true);
    assert_true(cairn_placement_count(CAIRN_BYTES_STORED) > stored);
    assert_true(ways[TILED_EAGER].launches > ways[EAGER].launches);
    assert_true(ways[TILED_REPLAY].launches > ways[REPLAY].launches);
    assert_true(ways[TILED_REPLAY].compiled_launches > ways[REPLAY].compiled_launches);
}

/* CAIRN_TEST_FILTER is a pattern for the names of the tests to run. */
int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {CASE(interpreted_replay_gives_eager_bits),
                                       CASE(compiled_replay_gives_eager_bits),
                                       PLACED(tiles_give_the_bits_of_whole_ops)};
    const char *named = getenv("CAIRN_CC");
    snprintf(usual_compiler, sizeof usual_compiler, "%s", named ? named : "cc");
    cmocka_set_test_filter(argc > 1 ? argv[1] : getenv("CAIRN_TEST_FILTER"));
    return cmocka_run_group_tests(tests, NULL, NULL);
}
