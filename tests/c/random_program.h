/* Seeded programs of random ops on random views, with in-place writes and early frees. */
#ifndef CAIRN_TESTS_RANDOM_PROGRAM_H
#define CAIRN_TESTS_RANDOM_PROGRAM_H

#include "support.h"

enum { MAX_LIVE = 30 };

typedef struct program {
    uint64_t seed, dice;
    bool is_large; /* it has fewer ops, on tensors of several MiB */
    cairn_stream *on;
    cairn_generator *generator;
    int count;
    cairn_tensor live[MAX_LIVE]; /* the inputs, then the results that have not been freed */
} program;

/* Makes the inputs. */
void begin_program(program *self, cairn_stream *on, uint64_t seed, bool is_large);

/* Frees any earlier results, and launches the program's ops, which are the same at each call. */
void launch_program(program *self);

void end_program(program *self);

#endif
