/* The pager: keeps device memory within a RAM budget, and the rest in other tiers. A buffer keeps
 * its address through every move, and any op that needs it brings it back.
 *
 * All but the questions wait for queued work, and are refused where that is.
 *
 * While a folder or peer cannot be read, work that needs it is paused. Waits then give
 * CAIRN_SYSTEM_ERROR, and the work goes on by itself once the tier is back. Configuring that
 * tier's setting as "none" makes the work fail instead. */
#ifndef CAIRN_PLACEMENT_H
#define CAIRN_PLACEMENT_H

#include "cairn/memory.h"
#include "cairn/registry.h"

CAIRN_BEGIN_DECLS

/* Each value is text, as in the variable named beside it. NULL or "none" gives the default.
 *
 *   ram        CAIRN_RAM_BUDGET    "2G", "1.5 GiB", "50%" of the machine's; by default no budget
 *   spill_dir  CAIRN_SPILL_DIR     the folder of NVME_MMAP; by default /var/tmp
 *   disk_dir   CAIRN_DISK_DIR      that of DISK and DISK_COMPRESSED; by default the same
 *   peer       CAIRN_PEER          "redis://:password@host:6379?timeout=5", with commas between
 *   gpu        CAIRN_GPU           "1", or "LOCAL_RANK": that of the VRAM tiers; by default 0
 *   spill_to   CAIRN_SPILL_TO      "NVME_MMAP,DISK": the tiers that eviction fills, in order
 *   budgets    CAIRN_TIER_BUDGETS  "NVME_MMAP=20G,VRAM_HOT=4G" */
typedef struct cairn_setting {
    const char *name, *value;
} cairn_setting;

typedef void (*cairn_warning_handler)(const char *message, void *context);

/* Changes the settings that are named, and evicts what no longer fits. What lies in an earlier
 * folder, peer or GPU stays there until it moves. With no handler, warnings go to standard error.
 */
CAIRN_API cairn_status cairn_placement_configure(const cairn_setting *settings, int count,
                                                 cairn_warning_handler warn, void *context);

/* Device memory that holds `size` bytes of a file, from `offset` on. It waits for the stream. With
 * no RAM budget the bytes are read now. Under one they are read when they are needed, and go
 * elsewhere only once they are written. Cairn keeps the file open and never writes it, so it may be
 * deleted or renamed over. If it is written in place, what needs it gives CAIRN_INVALID_DATA. */
CAIRN_API cairn_status cairn_buffer_from_file(cairn_stream *stream, const char *path,
                                              uint64_t offset, size_t size, cairn_buffer **out);

/* Call this before writing a file that buffers may be read from: it copies what they need to the
 * tiers. It does not wait for queued work, and does nothing for any other path. After a failure
 * some buffers still need the file. */
CAIRN_API cairn_status cairn_placement_release_file(const char *path);

/* The coldest tier that any part must be fetched from, or that the buffer is pinned in. */
CAIRN_API cairn_status cairn_buffer_tier(cairn_buffer *buffer, cairn_tier *out);

/* These give CAIRN_REFUSED with the registry's reason in *verdict, which may be NULL. After any
 * failure the buffer is whole, and where it was. */
CAIRN_API cairn_status cairn_buffer_promote(cairn_buffer *buffer, cairn_tier tier,
                                            cairn_verdict *verdict);
CAIRN_API cairn_status cairn_buffer_demote(cairn_buffer *buffer, cairn_tier tier,
                                           cairn_verdict *verdict);

/* A buffer that the calls above put outside RAM is pinned there, and ops work on a copy. Any other
 * is brought into RAM. Pins do not nest. */
CAIRN_API cairn_status cairn_buffer_pin(cairn_buffer *buffer, cairn_verdict *verdict);
CAIRN_API cairn_status cairn_buffer_unpin(cairn_buffer *buffer);

/* Where a pinned buffer's bytes can be read in place: a CUDA device address in the VRAM tiers, and
 * a host address in RAM and NVME_MMAP. It holds until the buffer is written, moved or unpinned. */
CAIRN_API cairn_status cairn_buffer_tier_address(cairn_buffer *buffer, uint64_t *out);

/* A tier counts the copies that it keeps of what is also in RAM. No budget reads as UINT64_MAX. */
CAIRN_API cairn_status cairn_placement_figures(cairn_tier tier, cairn_tier_figures *out);

typedef enum cairn_placement_counter {
    CAIRN_BYTES_LOADED = 0, /* from other tiers and from files, since the process began */
    CAIRN_BYTES_STORED = 1,
    CAIRN_BYTES_PREFETCHED = 2,    /* those loaded before an op was waiting for them */
    CAIRN_RESIDENT_BYTES = 3,      /* now, in whole 2 MiB pages: what the budget bounds */
    CAIRN_PEAK_RESIDENT_BYTES = 4, /* since the settings last changed */
    CAIRN_BYTES_IN_FILES = 5,      /* that can now be read from their own files */
    CAIRN_LOADING_NS = 6,          /* the time during which any load was under way */
    CAIRN_STORING_NS = 7,
    CAIRN_WAITING_NS = 8 /* that ops and the host spent waiting for their bytes to be in RAM */
} cairn_placement_counter;

/* 0 for an unknown counter. */
CAIRN_API uint64_t cairn_placement_count(cairn_placement_counter counter);

CAIRN_END_DECLS
#endif
