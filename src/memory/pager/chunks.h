/* A part's chunks, which chunk_mask.h defines, and their checksums. None of this needs the pager's
 * lock. `data` has the part's bytes, in its own memory or in another's. */
#ifndef CAIRN_MEMORY_PAGER_CHUNKS_H
#define CAIRN_MEMORY_PAGER_CHUNKS_H

#include "ir/view.h"
#include "memory/pager/page_table.h"

/* Removes the lowest consecutive chunks from *left, which has some, and gives them. */
cairn_chunks cairn_take_consecutive(cairn_chunks *left);

/* The part's bytes in some consecutive chunks, counted from its start. */
cairn_extent cairn_extent_of_chunks(const cairn_part *part, cairn_chunks chunks);

uint64_t cairn_bytes_of_chunks(const cairn_part *part, cairn_chunks chunks);

/* The caller has marked the part's page busy. */
void cairn_note_checksums(const cairn_part *part, cairn_chunks chunks, const char *data);
bool cairn_checksums_match(const cairn_part *part, cairn_chunks chunks, const char *data);

#endif
