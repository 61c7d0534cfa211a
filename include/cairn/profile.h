/* A timeline of what the runtime does, in the Trace Event format that Perfetto opens. It has a
 * track for each calling thread, queue and worker, and for each thread that moves bytes between
 * tiers. CAIRN_TRACE=file.json records the whole process in the same way. */
#ifndef CAIRN_PROFILE_H
#define CAIRN_PROFILE_H

#include "cairn/status.h"

CAIRN_BEGIN_DECLS

typedef struct cairn_profile cairn_profile;

/* Replaces the file, and writes to it as work runs. Times count from this call. Several profiles
 * may be open at once, but not on one file. */
CAIRN_API cairn_status cairn_profile_start(const char *path, cairn_profile **out);

/* Ends the profile even if it reports a failed write. It does not wait for queued work. */
CAIRN_API cairn_status cairn_profile_stop(cairn_profile *profile);

CAIRN_END_DECLS
#endif
