/* The members of an op with groups (ir/groups.h), as launches and their tiles. */
#ifndef CAIRN_TILER_MEMBERS_H
#define CAIRN_TILER_MEMBERS_H

#include "ir/groups.h"
#include "tiler/tiler.h"

/* Zero is its initial state. */
typedef struct cairn_member_list {
    cairn_member *members;
    cairn_job *jobs; /* one for each */
    int count;
    cairn_tile_list tiles;
} cairn_member_list;

/* The op's bounds must be in RAM. */
cairn_status cairn_list_members(const cairn_op *op, cairn_member_list *out);

/* Also tells the pager which weights were chosen. Their tiles load no neighbour's bytes. */
cairn_status cairn_tile_members(cairn_member_list *list);

void cairn_member_list_clear(cairn_member_list *list);

#endif
