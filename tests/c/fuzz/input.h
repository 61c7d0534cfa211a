/* What the fuzz targets share: reading choices from the input, and stopping on a broken promise. */
#ifndef CAIRN_TESTS_FUZZ_INPUT_H
#define CAIRN_TESTS_FUZZ_INPUT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/arith.h"
#include "cairn/status.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct input {
    const uint8_t *data;
    size_t size;
} input;

/* 0 once the input has run out, so 0 should be the most usual choice. */
static inline int below(input *in, int bound) {
    if (in->size == 0)
        return 0;
    in->size--;
    return *in->data++ % bound;
}

static inline bool one_in(input *in, int odds) {
    return below(in, odds) == odds - 1;
}

#define PICK(in, choices) ((choices)[below(in, CAIRN_LENGTH(choices))])

static inline void require(bool condition, const char *promise) {
    if (condition)
        return;
    fprintf(stderr, "broken: %s. The last error: %s\n", promise, cairn_last_error());
    abort();
}

#endif
