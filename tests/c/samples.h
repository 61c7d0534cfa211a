/* Small models that between them have every opcode that a model file can hold. Each takes "x" and
 * gives "y", both float32 [SAMPLE_ROWS, SAMPLE_WIDTH]. The tests, the fuzzer and the fault sweeps
 * share them, so they report failures only by their status. */
#ifndef CAIRN_TESTS_SAMPLES_H
#define CAIRN_TESTS_SAMPLES_H

#include "base/status.h"
#include "cairn/cairn.h"
#include "cairn/private_model.h"

enum { SAMPLE_ROWS = 8, SAMPLE_WIDTH = 32, SAMPLE_SIZE = SAMPLE_ROWS * SAMPLE_WIDTH };

/* Only DRAWS has random numbers, and only COUNTS has state: y is the sum of every x so far. */
typedef enum sample {
    SAMPLE_ROW_OPS,
    SAMPLE_PRODUCTS,
    SAMPLE_CONVOLUTIONS,
    SAMPLE_RESAMPLING,
    SAMPLE_QUANTIZED,
    SAMPLE_ATTENTION,
    SAMPLE_INDEXED,
    SAMPLE_DRAWS,
    SAMPLE_COUNTS,
    SAMPLE_COUNT
} sample;

typedef struct samples {
    cairn_stream *stream;
    cairn_generator *generator;
    cairn_tensor weights, halves, codes, ends, picks, state;
    cairn_quantized packed[3];
    cairn_tensor x, y; /* of the current run */
    cairn_buffer *made[64];
    int made_count;
} samples;

const char *sample_name(sample which);

/* Makes the weights. end_samples must follow, whatever the status. */
cairn_status begin_samples(samples *self, cairn_stream *stream);
void end_samples(samples *self);

/* Launches the sample's ops. Both tensors are row-major. */
cairn_status run_sample(samples *self, sample which, const cairn_tensor *y, const cairn_tensor *x);

/* Writes a file with an entry point for each of `count` samples from `first` on. */
cairn_status save_samples(samples *self, const char *path, sample first, int count);

#endif
