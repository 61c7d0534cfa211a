/* Finds one loop nest, a domain, that two ops can share, whatever views they were recorded with. */
#ifndef CAIRN_COMPILER_DOMAIN_H
#define CAIRN_COMPILER_DOMAIN_H

#include "ir/op.h"

/* One step along an axis of the domain is `steps` steps along the op's own `axis`. An axis of -1
 * means that the op is broadcast along it. */
typedef struct cairn_axis_source {
    int axis;
    int64_t steps;
} cairn_axis_source;

/* A shape with no axis of size 1, and how its axes map to those of up to two ops. */
typedef struct cairn_domain {
    int rank;
    uint32_t reduced;
    int64_t shape[CAIRN_MAX_RANK];
    cairn_axis_source sources[2][CAIRN_MAX_RANK];
} cairn_domain;

/* An op's shape, and its link: the operand through which it shares data with the other op. */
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

/* The kernel's own shape, with its axes in memory order and merged wherever its operands allow. */
cairn_domain cairn_domain_of(const cairn_op *op);

/* Looks for a domain on which both links address the same element at every point, and in which each
 * op's reductions keep their elements and their order. */
bool cairn_find_shared_domain(cairn_walk first, cairn_walk second, cairn_domain *out);

/* Rewrites an operand of op `which`, whose shape has `rank` axes, in the domain's axes. It has size
 * 1 and stride 0 on the axes along which it is broadcast. */
cairn_tensor cairn_view_in_domain(const cairn_domain *domain, int which, int rank,
                                  const cairn_tensor *view);

#endif
