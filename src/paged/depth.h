/* Cutting a box along what it sums over: a product's depth, or a kernel's reduced axes. The cuts
 * fall only where the order of summing has one already, and the sums are carried from piece to
 * piece. */
#ifndef CAIRN_PAGED_DEPTH_H
#define CAIRN_PAGED_DEPTH_H

#include "paged/box.h"

/* The pages that its thinnest piece takes, or INT64_MAX if the box cannot be cut so. */
cairn_status cairn_depth_cost(cairn_cutter *self, const cairn_box *box, int64_t *pages);

cairn_status cairn_do_in_depth(cairn_cutter *self, const cairn_box *box);

#endif
