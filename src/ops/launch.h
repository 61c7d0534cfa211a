/* How the operator library hands its ops to a stream. */
#ifndef CAIRN_OPS_LAUNCH_H
#define CAIRN_OPS_LAUNCH_H

#include "ops/kernel.h"
#include "runtime/submit.h"

/* Validates an op whose operands have each passed cairn_check_view, and submits it. An input
 * that an output would clobber is copied first. The op has at most CAIRN_MAX_KERNEL_OPERANDS
 * operands. */
cairn_status cairn_launch(cairn_stream *stream, cairn_op *op, cairn_generator *generator);

/* Finishes the kernel, and launches its op. */
cairn_status cairn_kernel_launch(cairn_kernel *kernel, cairn_stream *stream,
                                 cairn_generator *generator);

/* A launch drops such an op: an empty tensor may still have 2^48 rows, which nothing should walk.
 */
bool cairn_op_does_nothing(const cairn_op *op);

#endif
