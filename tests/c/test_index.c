/* Gather, scatter, scan and sort. */
#include <stdlib.h>

#include "support.h"

static cairn_tensor picks(cairn_dtype dtype, int64_t low, int64_t high, int rank,
                          const int64_t *shape) {
    cairn_tensor index = empty(dtype, rank, shape);
    OK(cairn_integers(stream, generator, &index, low, high));
    return index;
}

TEST(rows_are_taken_and_added_back_in_order) {
    enum { ROWS = 50, COUNT = 300, WIDTH = 1031 };
    cairn_tensor table = normal(CAIRN_FLOAT32, SHAPE(ROWS, WIDTH));
    cairn_tensor index = picks(CAIRN_INT32, -ROWS, ROWS - 1, SHAPE(3, COUNT / 3));
    cairn_tensor list = empty(CAIRN_FLOAT32, SHAPE(3, COUNT / 3, WIDTH));
    double *rows = values_of(&table);
    const double *chosen = values_of(&index);
    double *taken = zeros((int64_t)COUNT * WIDTH);
    for (int at = 0; at < COUNT * WIDTH; at++)
        taken[at] = rows[((int)chosen[at / WIDTH] + ROWS) % ROWS * WIDTH + at % WIDTH];
    for (int at = 0; at < COUNT * WIDTH; at++) {
        double *sum = &rows[((int)chosen[at / WIDTH] + ROWS) % ROWS * WIDTH + at % WIDTH];
        *sum = (float)*sum + (float)taken[at];
    }
    OK(cairn_take(stream, &list, &table, 0, &index, 1, CAIRN_INDEX_WRAP));
    OK(cairn_put(stream, &table, &list, 0, &index, 1, CAIRN_INDEX_WRAP | CAIRN_INDEX_ACCUMULATE));
    CLOSE(&list, taken, 0);
    CLOSE(&table, rows, 0);
}

TEST(elements_are_gathered_and_the_last_scattered_wins) {
    enum { ROWS = 70, WIDTH = 40, COUNT = 600 };
    for (cairn_dtype dtype = CAIRN_BOOL; dtype <= CAIRN_FLOAT64; dtype++) {
        int64_t most = dtype == CAIRN_BOOL ? 1 : 100;
        cairn_tensor table = transposed(picks(dtype, 0, most, SHAPE(WIDTH, ROWS)), 0, 1);
        cairn_tensor index = picks(CAIRN_INT64, 0, WIDTH - 1, SHAPE(ROWS, COUNT));
        cairn_tensor fresh = picks(dtype, 0, most, SHAPE(ROWS, COUNT));
        cairn_tensor list = empty(dtype, SHAPE(ROWS, COUNT));
        double *cells = values_of(&table);
        const double *chosen = values_of(&index);
        const double *written = values_of(&fresh);
        double *taken = zeros((int64_t)ROWS * COUNT);
        for (int at = 0; at < ROWS * COUNT; at++)
            taken[at] = cells[at / COUNT * WIDTH + (int)chosen[at]];
        for (int at = 0; at < ROWS * COUNT; at++)
            cells[at / COUNT * WIDTH + (int)chosen[at]] = written[at];
        OK(cairn_gather(stream, &list, &table, 1, &index, 0));
        OK(cairn_scatter(stream, &table, &fresh, 1, &index, 0));
        CLOSE(&list, taken, 0);
        CLOSE(&table, cells, 0);
    }
}

/* A small table is widened whole, and of a large one only what is picked. */
TEST(sums_of_16_bit_values_are_rounded_once) {
    enum { COUNT = 3000, WIDTH = 3, SIDE = 2 };
    for (int i = 0; i < 8; i++) {
        cairn_dtype dtype = i & 1 ? CAIRN_FLOAT16 : CAIRN_BFLOAT16;
        int64_t rows = i & 2 ? 50000 : 4;
        bool by_element = i & 4;
        cairn_tensor table = transposed(normal(dtype, SHAPE(WIDTH, SIDE, rows)), 0, 2);
        cairn_tensor values = normal(dtype, SHAPE(COUNT, SIDE, WIDTH));
        cairn_tensor indices[] = {by_element ? picks(CAIRN_INT64, -3, 3, SHAPE(COUNT, SIDE, WIDTH))
                                             : picks(CAIRN_INT32, -3, 3, SHAPE(COUNT, 1)),
                                  picks(CAIRN_INT64, -SIDE, SIDE - 1, SHAPE(COUNT, SIDE))};
        double *sums = values_of(&table);
        const double *terms = values_of(&values);
        const double *chosen[] = {values_of(&indices[0]), values_of(&indices[1])};
        for (int at = 0; at < COUNT * SIDE * WIDTH; at++) {
            int64_t row = ((int64_t)chosen[0][by_element ? at : at / WIDTH / SIDE] + rows) % rows;
            int64_t side = by_element ? at / WIDTH : (int64_t)chosen[1][at / WIDTH] + SIDE;
            double *sum = &sums[(row * SIDE + side % SIDE) * WIDTH + at % WIDTH];
            *sum = (float)*sum + (float)terms[at];
        }
        const unsigned flags = CAIRN_INDEX_WRAP | CAIRN_INDEX_ACCUMULATE;
        OK(by_element ? cairn_scatter(stream, &table, &values, 0, indices, flags)
                      : cairn_put(stream, &table, &values, 0, indices, 2, flags));
        cairn_tensor rounded = holding(sums, dtype, SHAPE(rows, SIDE, WIDTH));
        CLOSE(&table, values_of(&rounded), 0);

        OK(cairn_set_queue_mode(0));
        cairn_tensor bad = holding((double[]){0, 50000}, CAIRN_INT64, SHAPE(2));
        values = sliced(values, 0, 0, 2);
        FAILS(cairn_put(stream, &table, &values, 0, &bad, 1, flags), CAIRN_OUT_OF_RANGE,
              "index 50000");
        CLOSE(&table, values_of(&rounded), 0);
        OK(cairn_set_queue_mode(1));
    }
}

TEST(a_scan_converts_and_then_runs) {
    cairn_tensor flags = picks(CAIRN_BOOL, 0, 1, SHAPE(700, 30));
    cairn_tensor counts = empty(CAIRN_INT64, SHAPE(700, 30));
    double *wanted = values_of(&flags);
    for (int at = 30; at < 700 * 30; at++)
        wanted[at] += wanted[at - 30];
    OK(cairn_scan(stream, CAIRN_SUM, &counts, &flags, 0));
    CLOSE(&counts, wanted, 0);
}

static int by_value_then_position(const void *a, const void *b) {
    const double *x = a;
    const double *y = b;
    int order = (x[0] > y[0]) - (x[0] < y[0]);
    return order ? order : (x[1] > y[1]) - (x[1] < y[1]);
}

TEST(sort_and_top_k_are_stable) {
    const int64_t sizes[][2] = {{1, 1}, {50, 50}, {5000, 5000}, {5000, 1}, {20000, 300}, {9, 0}};
    for (int i = 0; i < 2 * CAIRN_LENGTH(sizes); i++) {
        int64_t length = sizes[i / 2][0];
        int64_t wanted = sizes[i / 2][1];
        cairn_tensor x = i % 4 < 2 ? normal(CAIRN_BFLOAT16, SHAPE(length, 3))
                                   : picks(CAIRN_INT16, -300, 300, SHAPE(length, 3));
        cairn_tensor values = empty(x.dtype, SHAPE(wanted, 3));
        cairn_tensor indices = empty(CAIRN_INT64, SHAPE(wanted, 3));
        const double *given = values_of(&x);
        double *pairs = zeros(2 * length);
        double *sorted = zeros(3 * wanted);
        double *places = zeros(3 * wanted);
        for (int line = 0; line < 3; line++) {
            for (int64_t at = 0; at < length; at++) {
                pairs[2 * at] = given[3 * at + line] * (i % 2 ? -1 : 1);
                pairs[2 * at + 1] = (double)at;
            }
            qsort(pairs, (size_t)length, 2 * sizeof(double), by_value_then_position);
            for (int64_t at = 0; at < wanted; at++) {
                places[3 * at + line] = pairs[2 * at + 1];
                sorted[3 * at + line] = given[3 * (int64_t)pairs[2 * at + 1] + line];
            }
        }
        OK(cairn_sort(stream, &values, &indices, &x, 0, i % 2));
        CLOSE(&values, sorted, 0);
        CLOSE(&indices, places, 0);
    }
}

MAIN(CASE(rows_are_taken_and_added_back_in_order),
     CASE(elements_are_gathered_and_the_last_scattered_wins),
     CASE(sums_of_16_bit_values_are_rounded_once), CASE(a_scan_converts_and_then_runs),
     CASE(sort_and_top_k_are_stable))
