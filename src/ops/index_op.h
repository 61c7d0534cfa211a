/* Building a gather or scatter op: begin it, then give it its indices in one of two ways. */
#ifndef CAIRN_OPS_INDEX_OP_H
#define CAIRN_OPS_INDEX_OP_H

#include "base/status.h"
#include "ir/op.h"

typedef struct cairn_index_op {
    cairn_op op;
    cairn_operand operands[CAIRN_INDEXED_FIRST_INDEX + CAIRN_MAX_RANK];
} cairn_index_op;

/* `table` is the tensor that is indexed; `list` holds the values taken from it or put into it. */
cairn_status cairn_index_op_begin(cairn_index_op *self, const char *name, cairn_opcode opcode,
                                  const cairn_tensor *table, const cairn_tensor *list, int axis,
                                  unsigned flags);

/* As cairn_take does: `count` indices, broadcast together, pick along consecutive axes. */
cairn_status cairn_index_op_pick_slices(cairn_index_op *self, const cairn_tensor *indices,
                                        int count);

/* As cairn_gather does: an index of the table's rank picks single elements along one axis. */
cairn_status cairn_index_op_pick_elements(cairn_index_op *self, const cairn_tensor *index);

#endif
