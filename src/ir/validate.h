/* The `validate` column of ir/opcodes.def. */
#ifndef CAIRN_IR_VALIDATE_H
#define CAIRN_IR_VALIDATE_H

#include "ir/op.h"

#define OPCODE(constant, name, traits, validate, iterate, in_place, draws, same, executor)         \
    cairn_status cairn_##validate(const cairn_op *op); /* NOLINT(*-redundant-declaration) */
#include "ir/opcodes.def"

/* `role` names the operand in the message. */
cairn_status cairn_require_like(const cairn_op *op, const char *role, int operand,
                                cairn_dtype dtype, int rank, const int64_t *shape);

/* Fails unless matmuls and attention take this dtype. */
cairn_status cairn_check_factor(const char *name, cairn_dtype dtype);

#endif
