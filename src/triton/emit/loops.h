/* Writes the loops over one box. The last of them is vectorised, and reads only contiguous rows, so
 * earlier ones stage whatever else it needs: strided and irregular loads, and library functions. */
#ifndef CAIRN_TRITON_EMIT_LOOPS_H
#define CAIRN_TRITON_EMIT_LOOPS_H

#include "triton/emit/uses.h"

/* A loop may be opened while another is open, and then runs before it. Gives that other. */
tt_loop *cairn_tt_open_loop(tt_nest *nest);

/* `before` may put a condition in front of the loops, and `pragma` stands before the inner one. */
void cairn_tt_close_loop(tt_nest *nest, tt_loop *outer, const char *before, const char *pragma,
                         const char *statement);

/* Computes the use in the open loop, and gives its variable. NULL gives NULL. */
const char *cairn_tt_element(tt_nest *nest, tt_use *use);

/* Room for a box of the node's elements. */
const char *cairn_tt_new_stage(tt_nest *nest, const tt_node *node);

/* The same as cairn_tt_element, but any work is done in a vectorised loop of its own. */
const char *cairn_tt_element_apart(tt_nest *nest, tt_use *use);

typedef struct tt_access {
    tt_terms terms;
    const char *addresses; /* a tt_affine */
    const char *mask, *is_inside;
    bool is_contiguous; /* this is known before it runs */
} tt_access;

/* Shrinks the box for addresses that are not irregular, and checks their bounds. A mask that is not
 * steady is left to the caller, and so is any warning. */
tt_access cairn_tt_check_box(tt_nest *nest, const tt_node *node, tt_use *addresses, tt_use *mask);

/* Counts what it costs to step through a row-major block. */
void cairn_tt_charge_for(tt_nest *nest, const tt_type *type, tt_axes axes);

/* Rough costs of an element, in cycles. They choose the axes of a nest. */
#define TT_STRIDED_COST 1.5
#define TT_CHECKED_COST 4.0

#endif
