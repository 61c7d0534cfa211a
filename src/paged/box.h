/* An op's domain is the axes that it walks, and a box is a range of each. A product's last axis is
 * its depth. */
#ifndef CAIRN_PAGED_BOX_H
#define CAIRN_PAGED_BOX_H

#include "cpu/cpu.h"
#include "paged/piece.h"

typedef struct cairn_box {
    int64_t start[CAIRN_MAX_RANK + 1], size[CAIRN_MAX_RANK + 1];
} cairn_box;

/* An op that is being cut. */
typedef struct cairn_cutter {
    cairn_pass *pass;
    cairn_op whole;
    cairn_product_order order; /* of a matmul */
    int rank;
    cairn_box domain;
    uint32_t overwritten;
    uint32_t windowed; /* the table, if indices pick which of its pages are needed */
    bool only_checks;  /* a scatter's indices */
    int64_t target;    /* pages for a piece */

    /* The op for the latest box. */
    cairn_op piece;
    cairn_operand operands[CAIRN_MAX_KERNEL_OPERANDS];
    void *launch;
} cairn_cutter;

/* Fills in the order, the rank and the domain. */
void cairn_find_domain(cairn_cutter *self);

/* Whether the box's two halves along the axis, run in turn, give what it would. */
bool cairn_may_cut(const cairn_cutter *self, const cairn_box *box, int axis);

void cairn_narrow(cairn_cutter *self, const cairn_box *box);

/* Adds what the box needs to the pass's needs, and leaves it as the piece. */
void cairn_add_box(cairn_cutter *self, const cairn_box *box);

#endif
