/* Which pool a stream's buffers come from, outside a capture. */
#ifndef CAIRN_RUNTIME_USER_POOLS_H
#define CAIRN_RUNTIME_USER_POOLS_H

#include "stream/stream.h"

/* The stream's own, unless this thread has selected a user's pool on its device. */
cairn_status cairn_selected_pool(const cairn_stream *stream, cairn_pool **out);

#endif
