/* Builds one kernel that does the work of one or two. A value that the first stores and the second
 * loads is forwarded, rounded as the store would have rounded it. */
#ifndef CAIRN_COMPILER_FUSE_PAIR_H
#define CAIRN_COMPILER_FUSE_PAIR_H

#include "compiler/domain.h"
#include "compiler/node.h"

/* Whether anything after the kernel may read the slot. */
typedef bool (*cairn_is_live)(const void *context, const cairn_buffer *placeholder);

/* The kernels must not be empty. They are ops 0 and 1 of the domain, and `second` may be NULL.
 * Stores to slots that are not live are left out. *out becomes a new node with no origins, or NULL
 * if no single kernel is sure to give the same results. */
cairn_status cairn_fuse_pair(const cairn_domain *domain, const cairn_node *first,
                             const cairn_node *second, cairn_is_live is_live, const void *context,
                             cairn_node **out);

/* Rewrites a kernel's shape and operands in the domain's axes, as the domain's op `which`. */
void cairn_move_to_domain(cairn_node *node, const cairn_domain *domain, int which);

/* Simplifies the cairn_node in *step and drops its dead stores. It stays as it is if that cannot be
 * done. */
cairn_status cairn_rewrite_kernel(void **step, cairn_is_live is_live, const void *context);

#endif
