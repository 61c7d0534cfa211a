/* How captured ops get their random keys: a counter now, and a generator's state at each replay. */
#ifndef CAIRN_GRAPH_RANDOM_KEYS_H
#define CAIRN_GRAPH_RANDOM_KEYS_H

#include "graph/capture.h"

/* These three need the captures' lock. The first gives the op its key and counter, and moves only
 * that counter. The others are cairn_generator_get and cairn_generator_set under capture. */
cairn_status cairn_record_draws(cairn_capture *capture, cairn_generator *generator, int draws,
                                cairn_traced_op *op);
cairn_status cairn_get_captured_state(cairn_capture *capture, cairn_generator *generator,
                                      cairn_generator_state *state);
cairn_status cairn_set_captured_state(cairn_capture *capture, cairn_generator *generator,
                                      cairn_generator_state state);

/* The key that a capture's latest replay took from the generator, if it has had one. */
bool cairn_borrow_key(uint64_t lender, cairn_generator *generator, cairn_random_key *key);

/* Takes a key for each of the capture's sources. On failure no generator has moved. */
cairn_status cairn_take_replay_keys(cairn_capture *capture, cairn_random_key *keys);

#endif
