#include <inttypes.h>
#include <stdlib.h>

#include "base/process.h"
#include "stream/stream.h"

/* One Philox counter gives four words, and the offset counts words. */
enum { OFFSET_STEP = 4 };

struct cairn_generator {
    pthread_mutex_t lock;
    cairn_random_key key;
};

/* A forked child may have inherited the lock while it was held, and has no other thread of ours. */
static void lock(cairn_generator *generator) {
    if (!cairn_is_forked_child())
        pthread_mutex_lock(&generator->lock);
}

static void unlock(cairn_generator *generator) {
    if (!cairn_is_forked_child())
        pthread_mutex_unlock(&generator->lock);
}

cairn_status cairn_generator_create(uint64_t seed, cairn_generator **out) {
    CAIRN_REQUIRE_POINTER(out);
    cairn_generator *generator = malloc(sizeof *generator);
    if (!generator)
        return CAIRN_NO_HEAP("a generator");
    pthread_mutex_init(&generator->lock, NULL);
    generator->key = (cairn_random_key){seed, 0};
    *out = generator;
    return CAIRN_OK;
}

void cairn_generator_destroy(cairn_generator *generator) {
    if (generator)
        pthread_mutex_destroy(&generator->lock);
    free(generator);
}

cairn_status cairn_generator_set(cairn_generator *generator, uint64_t seed, uint64_t offset) {
    CAIRN_REQUIRE_POINTER(generator);
    CAIRN_REQUIRE(offset % OFFSET_STEP == 0, "offset must be a multiple of 4, not %" PRIu64,
                  offset);
    lock(generator);
    generator->key = (cairn_random_key){seed, offset};
    unlock(generator);
    return CAIRN_OK;
}

cairn_status cairn_generator_draw(cairn_generator *generator, int draws, cairn_random_key *key) {
    CAIRN_REQUIRE(generator, "the generator is NULL");
    lock(generator);
    *key = generator->key;
    generator->key.offset += (uint64_t)draws * OFFSET_STEP;
    unlock(generator);
    return CAIRN_OK;
}

cairn_status cairn_generator_get(cairn_generator *generator, uint64_t *seed, uint64_t *offset) {
    CAIRN_REQUIRE_POINTER(seed);
    CAIRN_REQUIRE_POINTER(offset);
    cairn_random_key key;
    CAIRN_TRY(cairn_generator_draw(generator, 0, &key));
    *seed = key.seed;
    *offset = key.offset;
    return CAIRN_OK;
}

/* SplitMix64's finaliser: each bit of the result depends on every bit of the input. */
static uint64_t scramble(uint64_t value) {
    value = (value ^ value >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    value = (value ^ value >> 27) * UINT64_C(0x94D049BB133111EB);
    return value ^ value >> 31;
}

cairn_status cairn_generator_split(cairn_generator *generator, uint64_t *seed) {
    CAIRN_REQUIRE_POINTER(seed);
    cairn_random_key key;
    CAIRN_TRY(cairn_generator_draw(generator, 1, &key));
    *seed = scramble(scramble(key.seed) + (key.offset + 1) * UINT64_C(0x9E3779B97F4A7C15));
    return CAIRN_OK;
}
