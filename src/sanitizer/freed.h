/* Uses of freed buffers that may not have ended. A freed block goes straight back to the stream
 * that allocated it, so its next owner may race with them. All of this needs the sanitizer's lock.
 */
#ifndef CAIRN_SANITIZER_FREED_H
#define CAIRN_SANITIZER_FREED_H

#include "sanitizer/history.h"

/* How many buffers have been added. */
uint64_t cairn_freed_count(void);

void cairn_freed_add(const cairn_history *history);

/* Fails if the write may overwrite what an unfinished op uses of a freed buffer. A missing
 * record_stream is reported once, whether or not this allocator chose the same block. */
cairn_status cairn_freed_check(const cairn_history *history, const cairn_op_use *write,
                               const cairn_tensor *view);

#endif
