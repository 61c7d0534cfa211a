/* Getting and setting a generator's state, which under capture is that capture's counter. */
#include <inttypes.h>

#include "graph/random_keys.h"
#include "graph/recorder.h"
#include "stream/generator.h"

cairn_status cairn_generator_get(cairn_stream *stream, cairn_generator *generator,
                                 cairn_generator_state *state) {
    CAIRN_REQUIRE_POINTER(generator);
    CAIRN_REQUIRE_POINTER(state);
    if (stream)
        CAIRN_TRY(cairn_stream_check(stream));
    cairn_random_key key = cairn_generator_advance(generator, 0);
    *state = (cairn_generator_state){key.seed, key.offset, 0};
    cairn_capture *capture = stream ? cairn_recording_lock(stream) : NULL;
    return capture ? cairn_captures_unlock(cairn_get_captured_state(capture, generator, state))
                   : CAIRN_OK;
}

cairn_status cairn_generator_set(cairn_stream *stream, cairn_generator *generator,
                                 cairn_generator_state state) {
    CAIRN_REQUIRE_POINTER(generator);
    CAIRN_REQUIRE(state.offset % CAIRN_OFFSET_PER_DRAW == 0,
                  "offset must be a multiple of 4, not %" PRIu64, state.offset);
    if (stream)
        CAIRN_TRY(cairn_stream_check(stream));
    cairn_capture *capture = stream ? cairn_recording_lock(stream) : NULL;
    if (capture)
        return cairn_captures_unlock(cairn_set_captured_state(capture, generator, state));
    cairn_random_key start = {state.seed, 0};
    cairn_borrow_key(state.capture, generator, &start);
    cairn_generator_assign(generator, (cairn_random_key){start.seed, start.offset + state.offset});
    return CAIRN_OK;
}
