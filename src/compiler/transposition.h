/* A buffer in another order. Its elements, seen as [batch, channels, pixels], move to [batch,
 * pixels, channels], and each view of it is rewritten to name the same elements in their new
 * places. */
#ifndef CAIRN_COMPILER_TRANSPOSITION_H
#define CAIRN_COMPILER_TRANSPOSITION_H

#include "ir/op.h"

/* Both are 0 for a buffer that stays as it is. */
typedef struct cairn_transposition {
    int64_t channels, pixels;
} cairn_transposition;

/* A kernel's axis may run over pixels and channels both. This splits such axes of the operand, in
 * the whole op and as far as it can, which changes no result. Other ops stay as they are. */
void cairn_split_axes_for(cairn_op *op, int operand, cairn_transposition order);

/* False, with the view unchanged, if no strides name its elements in the new order. */
bool cairn_transpose_view(cairn_tensor *view, cairn_transposition order);

#endif
