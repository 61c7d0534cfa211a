/* Writing one kernel that does the work of one or two. What the first stores and the second loads
 * is passed on with the rounding that memory would have given it. */
#ifndef CAIRN_COMPILER_FUSE_PAIR_H
#define CAIRN_COMPILER_FUSE_PAIR_H

#include "compiler/domain.h"
#include "compiler/node.h"

/* Whether anything after the kernel may read the slot. */
typedef bool (*cairn_is_wanted)(const void *context, const cairn_buffer *placeholder);

/* The kernels have points, and follow the domain in the order given; `second` may be NULL. Stores
 * to a slot that is not wanted are left out. *out becomes a new node with no origins, or NULL if no
 * one kernel is sure to give the same results. */
cairn_status cairn_fuse_pair(const cairn_domain *domain, const cairn_node *first,
                             const cairn_node *second, cairn_is_wanted is_wanted,
                             const void *context, cairn_node **out);

/* Gives a kernel the domain's shape, in place. It follows the domain as op `which`. */
void cairn_move_to_domain(cairn_node *node, const cairn_domain *domain, int which);

/* Replaces the cairn_node in *step with its simplest form, where it has one. */
cairn_status cairn_rewrite_kernel(void **step, cairn_is_wanted is_wanted, const void *context);

#endif
