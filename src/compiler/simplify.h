/* Algebraic simplifications, applied while a program is built. None changes a bit of any result,
 * except a NaN's sign and payload. */
#ifndef CAIRN_COMPILER_SIMPLIFY_H
#define CAIRN_COMPILER_SIMPLIFY_H

#include "ir/builder.h"

/* A program being built, with its op's scalars. Zero is its initial state. */
typedef struct cairn_draft {
    cairn_builder builder;
    int scalar_count;
    cairn_word scalars[CAIRN_MAX_SCALARS];
} cairn_draft;

/* A new scalar of type F64 or I64. */
cairn_ssa cairn_draft_scalar(cairn_draft *draft, cairn_word word, cairn_type type);

/* Like the cairn_build_ functions of these names, in the cheapest form with the same bits. */
cairn_ssa cairn_draft_apply(cairn_draft *draft, cairn_primitive primitive, const cairn_ssa *given);
cairn_ssa cairn_draft_convert(cairn_draft *draft, cairn_ssa value, cairn_dtype dtype);
cairn_ssa cairn_draft_reduce(cairn_draft *draft, cairn_reducer reducer, cairn_ssa value);

#endif
