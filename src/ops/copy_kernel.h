/* The kernel that copies or fills a tensor. cairn_launch itself makes copies, so the caller says
 * how the kernel is launched. Neither function checks its arguments. */
#ifndef CAIRN_OPS_COPY_KERNEL_H
#define CAIRN_OPS_COPY_KERNEL_H

#include "cairn/random.h"
#include "ops/kernel.h"

typedef cairn_status (*cairn_launcher)(cairn_stream *stream, cairn_op *op,
                                       cairn_generator *generator);

/* Converts a number or a tensor to the dtype of `out`, and broadcasts it there. */
cairn_status cairn_copy_value(cairn_stream *stream, const char *name, const cairn_tensor *out,
                              cairn_value input, cairn_launcher launch);

/* The same for a tensor, but between equal dtypes it keeps every bit. */
cairn_status cairn_copy_elements(cairn_stream *stream, const cairn_tensor *out,
                                 const cairn_tensor *input, cairn_launcher launch);

#endif
