/* cairn_op_validate checks what a caller of the op builders can get wrong, and trusts the rest. An
 * op from a file has no builder behind it, so the audit checks that rest too. */
#ifndef CAIRN_MODEL_AUDIT_H
#define CAIRN_MODEL_AUDIT_H

#include "ir/op.h"

/* Validates the op, and refuses it unless cairn_launch could have recorded it in a forward pass.
 * One that passes is safe to compile and run, whatever its tensors hold.
 *
 * The opcode is in range, and a kernel's program came from the builder. Each operand with an access
 * has passed cairn_check_view, and its buffer has an address of its own; the others have none. */
cairn_status cairn_audit_op(const cairn_op *op);

#endif
