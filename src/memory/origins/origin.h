/* An **origin** is a run of bytes that Cairn can read again whenever it likes: a user's file, or
 * what a range of one decodes to. A part that has an origin needs no copy. Origins lie apart from
 * the tiers, and are never written. Everything here is safe from any thread. */
#ifndef CAIRN_MEMORY_ORIGINS_ORIGIN_H
#define CAIRN_MEMORY_ORIGINS_ORIGIN_H

#include <stdatomic.h>
#include <stdint.h>

#include "base/status.h"

typedef struct cairn_origin cairn_origin;

/* Each kind of origin extends this struct. It starts with one reference. */
struct cairn_origin {
    /* Gives the same bytes at every call, unless the file has changed, which the caller checks
     * afterwards. It may run on an I/O thread, so it must neither launch ops nor use the thread
     * pool. `data` may have any alignment. */
    cairn_status (*read)(cairn_origin *self, int64_t offset, int64_t size, char *data);
    void (*close)(cairn_origin *self);
    cairn_origin *file; /* that the bytes come from, kept alive by this one; itself for a file */
    atomic_int references;
};

/* Says that `size` bytes of something, from `at` on, are the origin's from `offset` on. */
typedef struct cairn_run {
    int64_t at, size;
    cairn_origin *origin;
    int64_t offset;
} cairn_run;

static inline cairn_origin *cairn_origin_hold(cairn_origin *origin) {
    atomic_fetch_add(&origin->references, 1);
    return origin;
}

/* Accepts NULL. */
static inline void cairn_origin_drop(cairn_origin *origin) {
    if (origin && atomic_fetch_sub(&origin->references, 1) == 1)
        origin->close(origin);
}

#endif
