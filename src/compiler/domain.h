/* Finding one shape that two ops can both walk, whatever views they were recorded with. */
#ifndef CAIRN_COMPILER_DOMAIN_H
#define CAIRN_COMPILER_DOMAIN_H

#include "ir/op.h"

/* One step along a domain's axis is `steps` along the op's own `axis`. With -1, the op stays put.
 */
typedef struct cairn_axis_source {
    int axis;
    int64_t steps;
} cairn_axis_source;

/* A shape with no axis of size 1, and how each of up to two ops follows it. */
typedef struct cairn_domain {
    int rank;
    uint32_t reduced;
    int64_t shape[CAIRN_MAX_RANK];
    cairn_axis_source sources[2][CAIRN_MAX_RANK];
} cairn_domain;

/* An op's shape, and one of its operands. */
typedef struct cairn_walk {
    int rank;
    const int64_t *shape;
    uint32_t reduced;
    const cairn_tensor *link;
} cairn_walk;

static inline cairn_walk cairn_kernel_walk(const cairn_op *op, int operand) {
    return (cairn_walk){op->kernel.rank, op->kernel.shape, op->kernel.reduced,
                        cairn_op_tensor(op, operand)};
}

/* The kernel's own shape, with as few axes as its operands allow, in the order of memory. */
cairn_domain cairn_domain_of(const cairn_op *op);

/* Looks for a domain on which both links name the same element at every point, and in which each
 * op's rows keep their members and their order. */
bool cairn_find_shared_domain(cairn_walk first, cairn_walk second, cairn_domain *out);

/* An operand of op `which`, whose shape has `rank` axes, with the domain's rank. It has size 1 and
 * stride 0 on the axes along which it stays put. */
cairn_tensor cairn_view_in_domain(const cairn_domain *domain, int which, int rank,
                                  const cairn_tensor *view);

#endif
