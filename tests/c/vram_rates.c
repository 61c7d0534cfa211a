/* Prints how fast bytes move to and from the GPU. It checks the bytes, and never the times. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "vram_support.h"

enum { ROUNDS = 3, MOST_MOVED_MIB = 1024, LAYERS = 32, MOST_WIDTH = 4096, LEAST_BUDGET_MIB = 6 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void print_moves(size_t bytes) {
    cairn_tensor x = patterned(bytes, 1);
    double there = INFINITY;
    double back = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double began = now();
        OK(cairn_buffer_promote(x.buffer, CAIRN_VRAM_HOT, NULL));
        double arrived = now();
        OK(cairn_buffer_demote(x.buffer, CAIRN_RAM_HOT, NULL));
        there = fmin(there, arrived - began);
        back = fmin(back, now() - arrived);
    }
    CHECK(has_pattern(x, 1));
    printf("  RAM to VRAM, %zu MiB: %.1f GB/s\n", bytes / MIB, (double)bytes / there / 1e9);
    printf("  VRAM to RAM, %zu MiB: %.1f GB/s\n", bytes / MIB, (double)bytes / back / 1e9);
    free_tensors();
}

typedef struct model {
    cairn_tensor weights[LAYERS], rows[2];
    float out[MOST_WIDTH];
    size_t row_bytes;
} model;

/* Takes one row through every layer, as decoding a token does. Gives the best time. */
static double run(model *self) {
    double best = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double began = now();
        OK(cairn_fill(stream(), &self->rows[0], cairn_integer_value(1)));
        for (int i = 0; i < LAYERS; i++)
            OK(cairn_matmul(stream(), &self->rows[(i + 1) % 2], &self->rows[i % 2],
                            &self->weights[i], NULL, 1, 0));
        OK(cairn_tensor_read(stream(), &self->rows[LAYERS % 2], self->out, self->row_bytes));
        best = fmin(best, now() - began);
    }
    return best;
}

static void print_cycle(int64_t width) {
    static model self;
    static char expected[sizeof self.out];
    cairn_generator *generator = NULL;
    OK(cairn_generator_create(7, &generator));
    self.row_bytes = (size_t)width * sizeof(float);
    self.rows[0] = matrix(1, width);
    self.rows[1] = matrix(1, width);
    double bound = sqrt(3.0 / (double)width); /* which keeps a row's length */
    for (int i = 0; i < LAYERS; i++) {
        self.weights[i] = matrix(width, width);
        OK(cairn_uniform(stream(), generator, &self.weights[i], -bound, bound));
    }
    cairn_generator_destroy(generator);
    OK(cairn_synchronize());
    double in_ram = run(&self);
    memcpy(expected, self.out, self.row_bytes);
    CHECK(isnormal(self.out[0]));

    char budget[32];
    size_t size = LAYERS * (size_t)width * self.row_bytes / MIB;
    snprintf(budget, sizeof budget, "%zu MiB",
             size / 4 > LEAST_BUDGET_MIB ? size / 4 : LEAST_BUDGET_MIB);
    CONFIGURE({"ram", budget}, {"spill_to", "VRAM_WARM"});
    run(&self);
    uint64_t before = cairn_placement_count(CAIRN_BYTES_LOADED);
    double paged = run(&self);
    double loaded = (double)(cairn_placement_count(CAIRN_BYTES_LOADED) - before) / ROUNDS;
    CHECK(loaded > 0 && memcmp(expected, self.out, self.row_bytes) == 0);
    printf("  %zu MiB of layers in %s of RAM: %.1f ms a pass, loading %.0f MiB at %.1f GB/s "
           "(%.1f ms with no budget)\n",
           size, budget, paged * 1e3, loaded / (double)MIB, loaded / paged / 1e9, in_ram * 1e3);
}

/* The sizes shrink to suit a small GPU. */
void print_rates(void) {
    size_t room = figures_of(CAIRN_VRAM_HOT).budget;
    size_t bytes = MOST_MOVED_MIB * MIB;
    int64_t width = MOST_WIDTH;
    while (bytes > room / 2)
        bytes /= 2;
    while (LAYERS * (size_t)(width * width) * sizeof(float) > room / 2)
        width /= 2;
    print_moves(bytes);
    CONFIGURE({"ram", NULL}); /* turns the pager off again */
    print_cycle(width);
}
