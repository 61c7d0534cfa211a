/* Compiling a closed recording, and running it as one task. */
#ifndef CAIRN_STREAM_REPLAY_H
#define CAIRN_STREAM_REPLAY_H

#include "paged/paged.h"
#include "stream/recording.h"

/* Sets its memory size. It can be replayed once it has an arena. */
cairn_status cairn_recording_compile(cairn_recording *recording);

/* Runs every step that can run, and returns the first failure. Takes no memory unless an op fails.
 */
cairn_status cairn_replay_run(cairn_recording *recording, const cairn_random_key *keys,
                              const cairn_binding *bindings, char *workspace);

/* The same while the pager is on. The pass has a timeline, and gives the temporaries and workspace.
 */
cairn_status cairn_replay_run_paged(cairn_recording *recording, const cairn_random_key *keys,
                                    const cairn_binding *bindings, cairn_pass *pass);

#endif
