/* Runs 256 MiB of layers within a budget of 64 MiB, and shows where their bytes lie.
 *
 *     cc placement.c $(pkg-config --cflags --libs cairn)
 */
#include <stdio.h>
#include <stdlib.h>

#include <cairn/cairn.h>

enum { LAYERS = 16, WIDTH = 2048, ROUNDS = 3 };

static void check(cairn_status status) {
    if (status != CAIRN_OK) {
        fprintf(stderr, "%s\n", cairn_last_error());
        exit(1);
    }
}

static cairn_tensor matrix(cairn_stream *stream, int64_t rows) {
    cairn_tensor tensor;
    check(cairn_tensor_allocate(stream, CAIRN_FLOAT32, 2, (const int64_t[]){rows, WIDTH}, &tensor));
    return tensor;
}

static double mebibytes(uint64_t bytes) {
    return (double)bytes / (1 << 20);
}

int main(void) {
    cairn_stream *stream = NULL;
    cairn_generator *generator = NULL;
    check(cairn_placement_configure(&(cairn_setting){"ram", "64M"}, 1, NULL, NULL));
    check(cairn_default_stream(&stream));
    check(cairn_generator_create(42, &generator));

    /* Nothing below needs to know of the budget. */
    cairn_tensor weights[LAYERS];
    cairn_tensor rows[] = {matrix(stream, 1), matrix(stream, 1)};
    for (int i = 0; i < LAYERS; i++) {
        weights[i] = matrix(stream, WIDTH);
        check(cairn_normal(stream, generator, &weights[i], 0, 0.022));
    }

    /* A buffer can be placed by hand too. */
    check(cairn_buffer_pin(weights[0].buffer, NULL));
    check(cairn_buffer_demote(weights[1].buffer, CAIRN_DISK, NULL));

    for (int round = 0; round < ROUNDS; round++) {
        float out[WIDTH];
        uint64_t before = cairn_placement_count(CAIRN_BYTES_LOADED);
        check(cairn_fill(stream, &rows[0], cairn_integer_value(1)));
        for (int i = 0; i < LAYERS; i++)
            check(cairn_matmul(stream, &rows[(i + 1) % 2], &rows[i % 2], &weights[i], NULL, 1, 0));
        check(cairn_tensor_read(stream, &rows[LAYERS % 2], out, sizeof out));
        printf("first output %.6f, after loading %.0f MiB\n", out[0],
               mebibytes(cairn_placement_count(CAIRN_BYTES_LOADED) - before));
    }
    for (cairn_tier tier = CAIRN_RAM_HOT; tier <= CAIRN_DISK; tier++) {
        cairn_tier_figures figures;
        check(cairn_placement_figures(tier, &figures));
        printf("%-10s %4.0f MiB\n", cairn_tier_name(tier), mebibytes(figures.bytes));
    }

    for (int i = 0; i < LAYERS; i++)
        cairn_buffer_free(weights[i].buffer);
    cairn_buffer_free(rows[0].buffer);
    cairn_buffer_free(rows[1].buffer);
    cairn_generator_destroy(generator);
    return 0;
}
