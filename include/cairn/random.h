/* Random numbers from Philox4x32-10.
 *
 * A value depends only on the generator's seed and offset and on the element's row-major index. An
 * op takes the seed and offset when it is launched, and moves the offset on. */
#ifndef CAIRN_RANDOM_H
#define CAIRN_RANDOM_H

#include "cairn/elementwise.h"

CAIRN_BEGIN_DECLS

typedef struct cairn_generator cairn_generator;

CAIRN_API cairn_status cairn_generator_create(uint64_t seed, cairn_generator **out);

/* Allowed while its ops are queued, and while graphs draw from it. Accepts NULL. */
CAIRN_API void cairn_generator_destroy(cairn_generator *generator);

typedef struct cairn_generator_state {
    uint64_t seed;
    uint64_t offset; /* a multiple of 4 */
    /* 0, or the number of the capture under which the state was got. The offset then counts from
     * wherever the generator stood at that graph's latest replay. */
    uint64_t capture;
} cairn_generator_state;

/* `stream` may be NULL. If it is being captured, these work on the capture's own counter, which
 * starts at 0 and whose last value each replay adds to the real offset. The seed cannot change. */
CAIRN_API cairn_status cairn_generator_get(cairn_stream *stream, cairn_generator *generator,
                                           cairn_generator_state *state);
CAIRN_API cairn_status cairn_generator_set(cairn_stream *stream, cairn_generator *generator,
                                           cairn_generator_state state);

/* Floating outputs. Uniform values lie in [low, high), and exponential ones are above 0. */
CAIRN_API cairn_status cairn_uniform(cairn_stream *stream, cairn_generator *generator,
                                     const cairn_tensor *out, double low, double high);
CAIRN_API cairn_status cairn_normal(cairn_stream *stream, cairn_generator *generator,
                                    const cairn_tensor *out, double mean, double deviation);
CAIRN_API cairn_status cairn_exponential(cairn_stream *stream, cairn_generator *generator,
                                         const cairn_tensor *out, double rate);

/* Whole numbers from low to high, both included. `out`'s dtype must hold them all exactly. */
CAIRN_API cairn_status cairn_integers(cairn_stream *stream, cairn_generator *generator,
                                      const cairn_tensor *out, int64_t low, int64_t high);

/* 1 with the given probability, else 0. A tensor of probabilities broadcasts to `out`. */
CAIRN_API cairn_status cairn_bernoulli(cairn_stream *stream, cairn_generator *generator,
                                       const cairn_tensor *out, cairn_value probability);

/* Zeroes each element with the given probability, and scales the rest to keep the mean. `mask` may
 * be NULL; it is bool, and true where the element was kept. */
CAIRN_API cairn_status cairn_dropout(cairn_stream *stream, cairn_generator *generator,
                                     const cairn_tensor *out, const cairn_tensor *mask,
                                     const cairn_tensor *input, double probability);

/* Fills the vector `out` with 0, 1, 2 and so on, in a random order. */
CAIRN_API cairn_status cairn_permutation(cairn_stream *stream, cairn_generator *generator,
                                         const cairn_tensor *out);

/* Draws int64 out[rows, samples] in proportion to weights[rows, categories]. Weights that are
 * negative, not finite or all zero in a row fail the op, with CAIRN_BAD_VALUE, when it runs. */
CAIRN_API cairn_status cairn_multinomial(cairn_stream *stream, cairn_generator *generator,
                                         const cairn_tensor *out, const cairn_tensor *weights,
                                         bool replacement);

CAIRN_END_DECLS
#endif
