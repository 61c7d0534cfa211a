#include "stream/generator.h"

#include <inttypes.h>

#include "base/process.h"

/* One Philox counter gives four words, and the offset counts words. */
enum { OFFSET_STEP = 4 };

struct cairn_generator {
    pthread_mutex_t lock; /* also guards the latest keys of the key sources that name it */
    atomic_int holds;     /* the user's, and one for each of those */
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

static cairn_random_key advance(cairn_generator *generator, uint64_t distance,
                                cairn_key_source *taker) {
    lock(generator);
    cairn_random_key key = generator->key;
    generator->key.offset += distance;
    if (taker) {
        taker->latest = key;
        taker->was_replayed = true;
    }
    unlock(generator);
    return key;
}

cairn_status cairn_generator_draw(cairn_generator *generator, int draws, cairn_random_key *key) {
    CAIRN_REQUIRE(generator, "the generator is NULL");
    *key = advance(generator, (uint64_t)draws * OFFSET_STEP, NULL);
    return CAIRN_OK;
}

static cairn_key_source *find_source(const cairn_recording *recording,
                                     const cairn_generator *generator, uint64_t lender) {
    for (int i = 0; i < recording->key_sources.count; i++) {
        cairn_key_source *source = recording->key_sources.items[i];
        if (source->generator == generator && source->lender == lender)
            return source;
    }
    return NULL;
}

static cairn_status enrol(cairn_recording *recording, cairn_generator *generator, uint64_t lender,
                          cairn_key_source **out) {
    *out = find_source(recording, generator, lender);
    if (*out)
        return CAIRN_OK;
    cairn_key_source *source = malloc(sizeof *source);
    CAIRN_TRY(cairn_list_adopt(&recording->key_sources, source));
    *source = (cairn_key_source){.generator = generator,
                                 .lender = lender,
                                 .number = recording->key_sources.count - 1,
                                 .in_force = source};
    atomic_fetch_add(&generator->holds, 1);
    *out = source;
    return CAIRN_OK;
}

cairn_status cairn_record_draws(cairn_recording *recording, cairn_generator *generator, int draws,
                                cairn_node *node) {
    CAIRN_REQUIRE(generator, "the generator is NULL");
    cairn_key_source *own = NULL;
    CAIRN_TRY(enrol(recording, generator, 0, &own));
    own->in_force->is_drawn_from = true;
    node->key = own->in_force->number;
    node->counter = own->in_force->counter;
    own->in_force->counter += (uint64_t)draws * OFFSET_STEP;
    return CAIRN_OK;
}

/* The key that the lender's latest replay took from the generator, if it has had one. */
static bool borrow_key(uint64_t lender, cairn_generator *generator, cairn_random_key *key) {
    const cairn_recording *recording = cairn_recording_lock_numbered(lender);
    if (!recording)
        return false;
    const cairn_key_source *source = find_source(recording, generator, 0);
    lock(generator);
    bool found = source && source->was_replayed;
    if (found)
        *key = source->latest;
    unlock(generator);
    cairn_recording_unlock(CAIRN_OK);
    return found;
}

cairn_status cairn_take_replay_keys(cairn_recording *recording, cairn_random_key *keys) {
    const cairn_list *sources = &recording->key_sources;
    for (int i = 0; i < sources->count; i++) {
        const cairn_key_source *source = sources->items[i];
        keys[i] = (cairn_random_key){0, 0};
        if (source->lender && !borrow_key(source->lender, source->generator, &keys[i]) &&
            source->is_drawn_from)
            return CAIRN_FAIL(CAIRN_BAD_STATE,
                              "this graph restores an RNG state that another graph saved, so that "
                              "one must be replayed first, and must not have been reset");
    }
    for (int i = 0; i < sources->count; i++) {
        cairn_key_source *source = sources->items[i];
        if (!source->lender)
            keys[i] = advance(source->generator, source->counter, source);
    }
    return CAIRN_OK;
}

static cairn_status get_recorded(cairn_recording *recording, cairn_generator *generator,
                                 cairn_generator_state *state) {
    cairn_key_source *own = NULL;
    CAIRN_TRY(enrol(recording, generator, 0, &own));
    state->offset = own->in_force->counter;
    state->capture = own->in_force->lender ? own->in_force->lender : recording->number;
    return CAIRN_OK;
}

cairn_status cairn_generator_get(cairn_stream *stream, cairn_generator *generator,
                                 cairn_generator_state *state) {
    CAIRN_REQUIRE_POINTER(generator);
    CAIRN_REQUIRE_POINTER(state);
    if (stream)
        CAIRN_TRY(cairn_stream_check(stream));
    cairn_random_key key = advance(generator, 0, NULL);
    *state = (cairn_generator_state){key.seed, key.offset, 0};
    cairn_recording *recording = stream ? cairn_recording_lock(stream) : NULL;
    return recording ? cairn_recording_unlock(get_recorded(recording, generator, state)) : CAIRN_OK;
}

static cairn_status set_recorded(cairn_recording *recording, cairn_generator *generator,
                                 cairn_generator_state state) {
    if (state.seed != advance(generator, 0, NULL).seed)
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "NPUGeneratorImpl::set_current_seed can be called during stream capture "
                          "only if new seed is the same as the original seed.");
    cairn_key_source *own = NULL;
    cairn_key_source *chosen = NULL;
    CAIRN_TRY(enrol(recording, generator, 0, &own));
    CAIRN_TRY(enrol(recording, generator, state.capture == recording->number ? 0 : state.capture,
                    &chosen));
    own->in_force = chosen;
    chosen->counter = state.offset;
    return CAIRN_OK;
}

cairn_status cairn_generator_set(cairn_stream *stream, cairn_generator *generator,
                                 cairn_generator_state state) {
    CAIRN_REQUIRE_POINTER(generator);
    CAIRN_REQUIRE(state.offset % OFFSET_STEP == 0, "offset must be a multiple of 4, not %" PRIu64,
                  state.offset);
    if (stream)
        CAIRN_TRY(cairn_stream_check(stream));
    cairn_recording *recording = stream ? cairn_recording_lock(stream) : NULL;
    if (recording)
        return cairn_recording_unlock(set_recorded(recording, generator, state));
    cairn_random_key start = {state.seed, 0};
    borrow_key(state.capture, generator, &start);
    lock(generator);
    generator->key = (cairn_random_key){start.seed, start.offset + state.offset};
    unlock(generator);
    return CAIRN_OK;
}
