/* A traced recording's parameters: slots that each call binds to buffers of its own. */
#ifndef CAIRN_STREAM_BINDINGS_H
#define CAIRN_STREAM_BINDINGS_H

#include "stream/recording.h"

/* Checks that the compiled plan, run with these, stays inside them and meets no new overlap. */
cairn_status cairn_check_bindings(const cairn_recording *recording, const cairn_binding *bindings,
                                  int count);

/* Needs the arena's lock. */
void cairn_bind(cairn_recording *recording, const cairn_binding *bindings);

#endif
