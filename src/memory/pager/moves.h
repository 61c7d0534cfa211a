/* Moves and pins that the user asks for. The pager is on, and the buffer's queued work has run. */
#ifndef CAIRN_MEMORY_PAGER_MOVES_H
#define CAIRN_MEMORY_PAGER_MOVES_H

#include "cairn/placement.h"

/* `direction` is CAIRN_VERDICT_PROMOTED or CAIRN_VERDICT_DEMOTED. */
cairn_status cairn_move(cairn_buffer *buffer, cairn_tier tier, cairn_verdict direction,
                        cairn_verdict *verdict);
cairn_status cairn_pin(cairn_buffer *buffer, cairn_verdict *verdict);
void cairn_unpin(cairn_buffer *buffer);
cairn_status cairn_locate_in_tier(cairn_buffer *buffer, uint64_t *address);

/* This one works with the pager off, and with work queued. */
cairn_tier cairn_tier_of(const cairn_buffer *buffer);

#endif
