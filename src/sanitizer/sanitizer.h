/* The stream sanitizer: it refuses a use of memory that a card could run beside a conflicting one.
 * Safe from any thread. A strand may be NULL, for work that is not checked. */
#ifndef CAIRN_SANITIZER_SANITIZER_H
#define CAIRN_SANITIZER_SANITIZER_H

#include "base/heap.h"
#include "sanitizer/report.h"

/* What one call does with memory. Its operands are sound, or have no buffer. */
typedef struct cairn_submission {
    const char *name;
    const cairn_operand *operands;
    int count;
    const char *const *replayed; /* for a replay, the name of each operand's op */
} cairn_submission;

/* Whether it uses the caller's own memory, and so returns only when it has run. */
bool cairn_blocks_host(const cairn_submission *call);

/* Records the uses, or fails with CAIRN_BAD_STATE and records none. After a call that blocks, the
 * host follows the strand. */
cairn_status cairn_sanitize(cairn_strand *strand, const cairn_submission *call);

/* The same for work whose call was at `site`, and which cannot be refused any more. This thread may
 * be in another call, so its scope does not count. */
cairn_status cairn_sanitize_deferred(cairn_strand *strand, const cairn_submission *call,
                                     const cairn_call_site *site);

void cairn_sanitize_allocation(cairn_buffer *buffer, const cairn_strand *home);
void cairn_sanitize_record_stream(cairn_buffer *buffer, cairn_strand *strand);

/* For a block that has a history, even if the sanitizer has been turned off since. If `was_kept`,
 * a graph has kept the block past its buffer's end, and has waited for its replays. */
void cairn_sanitize_free(cairn_block *block, bool was_kept);

#endif
