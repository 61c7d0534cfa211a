/* The audit's parts for some kinds of op. They run before validation, and all but a kernel's after
 * the operands' accesses are checked. */
#ifndef CAIRN_MODEL_AUDIT_PARTS_H
#define CAIRN_MODEL_AUDIT_PARTS_H

#include "ir/op.h"

cairn_status cairn_audit_kernel(const cairn_op *op);
cairn_status cairn_audit_convolution(const cairn_op *op);
cairn_status cairn_audit_resample(const cairn_op *op);

static inline bool cairn_is_within(int64_t value, int64_t least, int64_t most) {
    return value >= least && value <= most;
}

#endif
