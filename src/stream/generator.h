/* A generator is a seed and an offset. Safe from any thread, and in a forked child. */
#ifndef CAIRN_STREAM_GENERATOR_H
#define CAIRN_STREAM_GENERATOR_H

#include "cairn/random.h"
#include "ir/op.h"

/* What one draw adds to the offset: a Philox counter gives four words, and the offset counts words.
 */
enum { CAIRN_OFFSET_PER_DRAW = 4 };

/* Gives the key as it was, and moves the offset on. */
cairn_random_key cairn_generator_advance(cairn_generator *generator, uint64_t distance);
void cairn_generator_assign(cairn_generator *generator, cairn_random_key key);

/* cairn_generator_destroy drops a hold. */
void cairn_generator_hold(cairn_generator *generator);

#endif
