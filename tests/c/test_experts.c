/* Grouped products under a budget, with their weights in a file. */
#include <stdlib.h>
#include <unistd.h>

#include "support.h"

/* An expert is 768 KiB, so most pages hold parts of three. */
enum { EXPERTS = 48, WIDTH = 512, HEIGHT = 384, EXPERT_BYTES = WIDTH * HEIGHT * 4, HEADER = 24 };

static char path[] = "/var/tmp/cairn-experts-XXXXXX";
static cairn_tensor weights[EXPERTS];

UNSANITIZED static bool write_experts(int file) {
    static float expert[WIDTH * HEIGHT];
    bool is_written = ftruncate(file, HEADER) == 0 && lseek(file, HEADER, SEEK_SET) == HEADER;
    for (int number = 0; number < EXPERTS; number++) {
        for (int i = 0; i < WIDTH * HEIGHT; i++)
            expert[i] = (float)((i * 7 + i / 13 + number * 5) % 101 - 50) / 777;
        is_written &= write(file, expert, sizeof expert) == sizeof expert;
    }
    return is_written;
}

static void load(const char *budget) {
    cairn_buffer *buffer = NULL;
    CONFIGURE({"ram", budget});
    OK(cairn_buffer_from_file(stream, path, HEADER, (size_t)EXPERTS * EXPERT_BYTES, &buffer));
    for (int64_t i = 0; i < EXPERTS; i++)
        weights[i] = (cairn_tensor){buffer, i * WIDTH * HEIGHT, CAIRN_FLOAT32,
                                    2,      {WIDTH, HEIGHT},    {1, WIDTH}};
}

static void unload(void) {
    OK(cairn_synchronize());
    cairn_buffer_free(weights->buffer);
}

/* Gives each of two different experts half of the rows. */
static void route(const cairn_tensor *ends, int64_t rows, int first, int second) {
    int64_t values[EXPERTS];
    for (int i = 0; i < EXPERTS; i++)
        values[i] = rows / 2 * ((i >= first) + (i >= second));
    OK(cairn_tensor_write(stream, ends, values, sizeof values));
}

static uint64_t loaded(void) {
    OK(cairn_synchronize());
    return cairn_placement_count(CAIRN_BYTES_LOADED);
}

TEST(only_the_chosen_are_loaded_and_they_give_the_same_bits) {
    for (int64_t rows = 2; rows < 200; rows *= 40) {
        cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(rows, WIDTH));
        cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(rows, HEIGHT));
        cairn_tensor ends = empty(CAIRN_INT64, SHAPE(EXPERTS));
        const double *expected[3];
        load(NULL);
        for (int step = 0; step < 3; step++) {
            route(&ends, rows, 1 + step, 40 - 9 * step);
            OK(cairn_grouped_matmul(stream, &out, &x, weights, NULL, &ends));
            expected[step] = values_of(&out);
        }
        unload();
        load("32M");
        if (rows > 2) /* the same holds for experts that were spilled */
            OK(cairn_buffer_demote(weights->buffer, CAIRN_DISK, NULL));
        cairn_graph *graph = NULL;
        cairn_stream *side = NULL;
        OK(cairn_graph_create(&graph));
        OK(cairn_stream_create(&side));
        OK(cairn_graph_begin(graph, side, 0, CAIRN_CAPTURE_GLOBAL));
        OK(cairn_grouped_matmul(side, &out, &x, weights, NULL, &ends));
        OK(cairn_graph_end(graph, side));
        for (int step = 0; step < 6; step++) {
            const uint64_t before = loaded();
            route(&ends, rows, 1 + step % 3, 40 - 9 * (step % 3));
            OK(step % 2 ? cairn_graph_replay(graph, stream)
                        : cairn_grouped_matmul(stream, &out, &x, weights, NULL, &ends));
            CLOSE(&out, expected[step % 3], 0);
            assert_in_range(loaded() - before, step < 3 ? EXPERT_BYTES * 19 / 10 : 0,
                            step < 3 ? EXPERT_BYTES * 21 / 10 : 0);
        }
        cairn_graph_destroy(graph);
        OK(cairn_stream_destroy(side));
        unload();
    }
}

/* Between two uses of a favourite, more others pass than the budget holds, which defeats LRU. */
TEST(the_most_chosen_stay_in_ram) {
    enum { FAVOURITE = 1, GAP = 10, STEPS = 12 * GAP };
    load("12M");
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(2, WIDTH));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(2, HEIGHT));
    cairn_tensor ends = empty(CAIRN_INT64, SHAPE(EXPERTS));
    int misses = 0;
    for (int step = 0, other = 0; step < STEPS; step++) {
        const bool is_favourite = step % GAP == 0 || step < 3 * GAP;
        const int chosen = is_favourite ? FAVOURITE : 6 + other++ * 11 % (EXPERTS - 6);
        const uint64_t before = loaded();
        route(&ends, 2, chosen, EXPERTS);
        OK(cairn_grouped_matmul(stream, &out, &x, weights, NULL, &ends));
        misses += is_favourite && loaded() > before;
    }
    assert_int_equal(misses, 1);
    unload();
}

TEST(one_expert_may_be_larger_than_the_budget) {
    const double *expected = NULL;
    for (int has_budget = 0; has_budget < 2; has_budget++) {
        load(has_budget ? "10M" : NULL);
        const int64_t height = EXPERTS / 2L * HEIGHT;
        cairn_tensor halves[] = {weights[0], weights[EXPERTS / 2]};
        halves[0].shape[1] = halves[1].shape[1] = height;
        cairn_tensor x = holding(zeros(3L * WIDTH), CAIRN_FLOAT32, SHAPE(3, WIDTH));
        OK(cairn_arange(stream, &x, cairn_integer_value(-700), cairn_integer_value(1)));
        cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(3, height));
        cairn_tensor ends = holding((double[]){1, 3}, CAIRN_INT32, SHAPE(2));
        OK(cairn_grouped_matmul(stream, &out, &x, halves, NULL, &ends));
        if (has_budget)
            CLOSE(&out, expected, 0);
        expected = values_of(&out);
        unload();
    }
}

TEST(bad_bounds_load_nothing) {
    load("12M");
    cairn_tensor x = normal(CAIRN_FLOAT32, SHAPE(2, WIDTH));
    cairn_tensor out = empty(CAIRN_FLOAT32, SHAPE(2, HEIGHT));
    cairn_tensor ends = empty(CAIRN_INT64, SHAPE(EXPERTS));
    const uint64_t before = loaded();
    route(&ends, 4, 3, 5);
    OK(cairn_grouped_matmul(stream, &out, &x, weights, NULL, &ends));
    FAILS(cairn_synchronize(), CAIRN_OUT_OF_RANGE, "from 2 to 4");
    assert_int_equal(loaded(), before);
    unload();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        PLACED(only_the_chosen_are_loaded_and_they_give_the_same_bits),
        PLACED(the_most_chosen_stay_in_ram), PLACED(one_expert_may_be_larger_than_the_budget),
        PLACED(bad_bounds_load_nothing)};
    int file = mkstemp(path);
    int failed = file < 0 || !write_experts(file) || cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failed;
}
