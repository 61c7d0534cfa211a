/* Exact simplifications, made while a program is written. None changes a bit of any result, but for
 * a NaN's sign and payload. */
#ifndef CAIRN_COMPILER_SIMPLIFY_H
#define CAIRN_COMPILER_SIMPLIFY_H

#include "ir/builder.h"

/* A program in the making, with its op's scalars. Zero is its initial state. */
typedef struct cairn_draft {
    cairn_builder builder;
    int scalar_count;
    cairn_word scalars[CAIRN_MAX_SCALARS];
} cairn_draft;

/* A new scalar of type F64 or I64. */
cairn_ssa cairn_draft_scalar(cairn_draft *draft, cairn_word word, cairn_type type);

/* As their cairn_build_ twins, in the cheapest form that gives the same bits. */
cairn_ssa cairn_draft_apply(cairn_draft *draft, cairn_primitive primitive, const cairn_ssa *given);
cairn_ssa cairn_draft_convert(cairn_draft *draft, cairn_ssa value, cairn_dtype dtype);
cairn_ssa cairn_draft_reduce(cairn_draft *draft, cairn_reducer fold, cairn_ssa value);

#endif
