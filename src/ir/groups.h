/* An op with groups stands for plain ops, its **members**: one or two for each group that has work.
 * Which those are is known only when it runs, and can read its bounds. */
#ifndef CAIRN_IR_GROUPS_H
#define CAIRN_IR_GROUPS_H

#include "ir/op.h"

enum { CAIRN_MOST_MEMBERS = 2 };

/* The op points to the operands beside it. */
typedef struct cairn_member {
    cairn_op op;
    cairn_operand operands[CAIRN_MATMUL_OPERANDS];
    int chosen; /* the operand that only this group reads, or -1 */
} cairn_member;

/* One index of the view's first axis, without that axis. */
cairn_tensor cairn_slice_of_group(const cairn_tensor *stack, int64_t group);

static inline int64_t cairn_group_count(const cairn_op *op) {
    return cairn_op_tensor(op, CAIRN_GROUP_BOUNDS)->shape[0] - 1;
}

/* These two read the bounds. The second needs the first to have passed, and gives how many members
 * the group has. */
cairn_status cairn_check_group_bounds(const cairn_op *op);
int cairn_members_of(const cairn_op *op, int64_t group, cairn_member out[CAIRN_MOST_MEMBERS]);

/* Those of a group that had all the rows, or all of K. They are not to be run. */
int cairn_largest_members(const cairn_op *op, cairn_member out[CAIRN_MOST_MEMBERS]);

#endif
