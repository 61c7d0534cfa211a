#include "graph/random_keys.h"

#include "stream/generator.h"

static cairn_key_source *find_source(const cairn_capture *capture, const cairn_generator *generator,
                                     uint64_t lender) {
    for (int i = 0; i < capture->key_sources.count; i++) {
        cairn_key_source *source = capture->key_sources.items[i];
        if (source->generator == generator && source->lender == lender)
            return source;
    }
    return NULL;
}

static cairn_status enrol(cairn_capture *capture, cairn_generator *generator, uint64_t lender,
                          cairn_key_source **out) {
    *out = find_source(capture, generator, lender);
    if (*out)
        return CAIRN_OK;
    cairn_key_source *source = malloc(sizeof *source);
    CAIRN_TRY(cairn_list_adopt(&capture->key_sources, source));
    *source = (cairn_key_source){.generator = generator,
                                 .lender = lender,
                                 .number = capture->key_sources.count - 1,
                                 .in_force = source};
    cairn_generator_hold(generator);
    *out = source;
    return CAIRN_OK;
}

cairn_status cairn_record_draws(cairn_capture *capture, cairn_generator *generator, int draws,
                                cairn_traced_op *op) {
    CAIRN_REQUIRE(generator, "the generator is NULL");
    cairn_key_source *own = NULL;
    CAIRN_TRY(enrol(capture, generator, 0, &own));
    own->in_force->is_drawn_from = true;
    op->key = own->in_force->number;
    op->counter = own->in_force->counter;
    own->in_force->counter += (uint64_t)draws * CAIRN_OFFSET_PER_DRAW;
    return CAIRN_OK;
}

bool cairn_borrow_key(uint64_t lender, cairn_generator *generator, cairn_random_key *key) {
    const cairn_capture *capture = cairn_capture_lock_numbered(lender);
    if (!capture)
        return false;
    const cairn_key_source *source = find_source(capture, generator, 0);
    bool found = source && source->was_replayed;
    if (found)
        *key = source->latest;
    cairn_captures_unlock(CAIRN_OK);
    return found;
}

cairn_status cairn_take_replay_keys(cairn_capture *capture, cairn_random_key *keys) {
    const cairn_list *sources = &capture->key_sources;
    if (sources->count == 0)
        return CAIRN_OK;
    for (int i = 0; i < sources->count; i++) {
        const cairn_key_source *source = sources->items[i];
        keys[i] = (cairn_random_key){0, 0};
        if (source->lender && !cairn_borrow_key(source->lender, source->generator, &keys[i]) &&
            source->is_drawn_from)
            return CAIRN_FAIL(CAIRN_BAD_STATE,
                              "this graph restores an RNG state that another graph saved, so that "
                              "one must be replayed first, and must not have been reset");
    }
    cairn_captures_lock();
    for (int i = 0; i < sources->count; i++) {
        cairn_key_source *source = sources->items[i];
        if (source->lender)
            continue;
        keys[i] = source->latest = cairn_generator_advance(source->generator, source->counter);
        source->was_replayed = true;
    }
    return cairn_captures_unlock(CAIRN_OK);
}

cairn_status cairn_get_captured_state(cairn_capture *capture, cairn_generator *generator,
                                      cairn_generator_state *state) {
    cairn_key_source *own = NULL;
    CAIRN_TRY(enrol(capture, generator, 0, &own));
    state->offset = own->in_force->counter;
    state->capture = own->in_force->lender ? own->in_force->lender : capture->number;
    return CAIRN_OK;
}

cairn_status cairn_set_captured_state(cairn_capture *capture, cairn_generator *generator,
                                      cairn_generator_state state) {
    if (state.seed != cairn_generator_advance(generator, 0).seed)
        return CAIRN_REFUSE(CAIRN_REASON_NEW_SEED_UNDER_CAPTURE,
                            "a generator's seed cannot change during a capture");
    cairn_key_source *own = NULL;
    cairn_key_source *chosen = NULL;
    CAIRN_TRY(enrol(capture, generator, 0, &own));
    CAIRN_TRY(
        enrol(capture, generator, state.capture == capture->number ? 0 : state.capture, &chosen));
    own->in_force = chosen;
    chosen->counter = state.offset;
    return CAIRN_OK;
}
