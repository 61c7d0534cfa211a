/* How ops get their keys from generators: at once, or at each replay. */
#ifndef CAIRN_STREAM_GENERATOR_H
#define CAIRN_STREAM_GENERATOR_H

#include "stream/recording.h"

/* Takes the key for `draws` draws, and moves the generator past them. */
cairn_status cairn_generator_draw(cairn_generator *generator, int draws, cairn_random_key *key);

/* Gives the node its key and counter, and moves only that counter. Needs the recorder's lock. */
cairn_status cairn_record_draws(cairn_recording *recording, cairn_generator *generator, int draws,
                                cairn_node *node);

/* Takes a key for each of the recording's sources. On failure no generator has moved. */
cairn_status cairn_take_replay_keys(cairn_recording *recording, cairn_random_key *keys);

#endif
