#include "stream/generator.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/process.h"

struct cairn_generator {
    pthread_mutex_t lock;
    atomic_int holds; /* one for the user, and one for each capture that draws from it */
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
    atomic_init(&generator->holds, 1);
    generator->key = (cairn_random_key){seed, 0};
    *out = generator;
    return CAIRN_OK;
}

void cairn_generator_destroy(cairn_generator *generator) {
    if (generator && atomic_fetch_sub(&generator->holds, 1) == 1) {
        pthread_mutex_destroy(&generator->lock);
        free(generator);
    }
}

void cairn_generator_hold(cairn_generator *generator) {
    atomic_fetch_add(&generator->holds, 1);
}

cairn_random_key cairn_generator_advance(cairn_generator *generator, uint64_t distance) {
    lock(generator);
    cairn_random_key key = generator->key;
    generator->key.offset += distance;
    unlock(generator);
    return key;
}

void cairn_generator_assign(cairn_generator *generator, cairn_random_key key) {
    lock(generator);
    generator->key = key;
    unlock(generator);
}
