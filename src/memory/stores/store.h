/* A store keeps bytes outside RAM. Its calls are safe from any thread, and may be slow. */
#ifndef CAIRN_MEMORY_STORES_STORE_H
#define CAIRN_MEMORY_STORES_STORE_H

#include <stdatomic.h>

#include "base/list.h"
#include "cairn/runtime.h"

/* Direct I/O needs addresses, offsets and sizes to be multiples of this. */
enum { CAIRN_IO_UNIT = 4096 };

/* An **extent** is one buffer's space in a store. Each kind of store extends this struct, and
 * the pager owns these fields. */
typedef struct cairn_store_extent {
    struct cairn_store *store;
    int64_t users;
    struct cairn_store_extent *next;
} cairn_store_extent;

/* One part of an extent, of at most CAIRN_HUGE_PAGE bytes. An index has the same offset at every
 * call, and `offset` and `data` are equal modulo CAIRN_IO_UNIT. */
typedef struct cairn_slice {
    int64_t index;
    size_t offset, size;
    char *data;
} cairn_slice;

typedef struct cairn_store cairn_store;

/* A store's latest failure, kept so that the tasks already queued do not each wait to find it
 * out. The pager owns these, in pairs: one for reads, and one for writes. */
typedef struct cairn_outage {
    uint64_t last_task;
    int64_t failed_at;
    char message[CAIRN_MESSAGE_SIZE];
} cairn_outage;

typedef struct cairn_store_kind {
    /* CAIRN_REFUSED if the store has no room. */
    cairn_status (*reserve)(cairn_store *store, size_t size, int64_t parts,
                            cairn_store_extent **out);
    cairn_status (*write)(cairn_store_extent *extent, cairn_slice slice);
    /* CAIRN_INVALID_DATA if the bytes are gone or damaged for good. After any other failure a later
     * read may succeed, and the first one after the store's return does. */
    cairn_status (*read)(cairn_store_extent *extent, cairn_slice slice);
    void (*release)(cairn_store_extent *extent);
    void (*close)(cairn_store *store);
    /* Gives the address of the extent's first byte. NULL for a store that cannot be read in
     * place. One that can also takes a slice that is only some of a part. */
    cairn_status (*locate)(cairn_store_extent *extent, uint64_t *address);
    /* The user may write such a store in place, so it has no checksums. */
    bool is_memory;
    /* Gives a part's own pair of outages. NULL for a store whose parts all fail together. */
    cairn_outage *(*outages_of)(cairn_store_extent *extent, int64_t index);
} cairn_store_kind;

/* Each kind of store extends this struct. It starts with one reference, counted in `holds`. */
struct cairn_store {
    const cairn_store_kind *kind;
    atomic_int holds;
    cairn_outage outages[2];
};

static inline cairn_store *cairn_store_hold(cairn_store *store) {
    if (store)
        atomic_fetch_add(&store->holds, 1);
    return store;
}

static inline void cairn_store_drop(cairn_store *store) {
    if (store && atomic_fetch_sub(&store->holds, 1) == 1)
        store->kind->close(store);
}

/* `warnings` gets texts from malloc. A kind that this build lacks fails, and says what it needs. */
cairn_status cairn_open_file_store(const char *folder, cairn_list *warnings, cairn_store **out);
cairn_status cairn_open_compressed_store(const char *folder, cairn_list *warnings,
                                         cairn_store **out);
cairn_status cairn_open_peer_store(const char *addresses, cairn_list *warnings, cairn_store **out);

/* CAIRN_REFUSED if there is no GPU, or if it is too full to be used at all. The second answer is
 * repeated for a while without asking the driver, unless cairn_vram_try_again is called. */
cairn_status cairn_open_vram_store(int gpu, cairn_store **out);
void cairn_vram_try_again(void);

/* Gives every peer's keys another day to live, as a thread does each hour. False, after a warning
 * on standard error, if some server did not. */
bool cairn_renew_peer_keys(void);

/* 0 if the GPU cannot be used. It is slow unless a store is open on that GPU. */
size_t cairn_vram_free_bytes(int gpu);

/* A text that is already in the list is left out. */
cairn_status cairn_add_warning(cairn_list *warnings, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

void cairn_stores_visit_info(cairn_info_visitor visit, void *context);

#endif
