/* Arguments for the C API that are mostly sound, so that calls get past its first checks. */
#ifndef CAIRN_TESTS_FUZZ_ARGUMENTS_H
#define CAIRN_TESTS_FUZZ_ARGUMENTS_H

#include "cairn/cairn.h"
#include "input.h"

/* The size leaves a gap before the next block, which the allocator poisons. */
enum { BUFFERS = 12, BUFFER_BYTES = 8192 + 8, LETTERS = 6, MOST_TENSORS = 16 };

typedef struct source {
    input in;
    cairn_buffer *buffers[BUFFERS];
    bool is_heavy; /* some tensor is sound, but would take too long to work through */

    /* For one call. */
    int64_t sizes[LETTERS];
    cairn_dtype dtype;
    cairn_tensor tensors[MOST_TENSORS];
    int count, first_buffer;
} source;

void begin_call(source *from);

/* `axes` has a letter from a to f for each size that the call's tensors share, or a digit. A first
 * I, N, S, U, B or F asks for int64, int32, int8, uint8, bool or float32, in place of the call's
 * dtype. It may give NULL. */
const cairn_tensor *tensor(source *from, const char *axes);
const cairn_tensor *tensor_or_none(source *from, const char *axes);
cairn_value value(source *from, const char *axes);

/* Mostly from 0 to below `usual`. */
int64_t integer(source *from, int usual);
double real(source *from);

#endif
