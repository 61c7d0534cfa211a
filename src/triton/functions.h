/* The table of elementwise functions, named as Triton's IR and libdevice name them. */
#ifndef CAIRN_TRITON_FUNCTIONS_H
#define CAIRN_TRITON_FUNCTIONS_H

#include "triton/types.h"

typedef enum tt_domain {
    TT_ON_FLOATS, /* F32 and F64 */
    TT_ON_SIGNED, /* integers other than I1 */
    TT_ON_UNSIGNED,
    TT_ON_BITS, /* any integers */
    TT_INTERNAL /* no statement names it directly */
} tt_domain;

/* What becomes of arguments that are affine in a block's coordinates. */
typedef enum tt_rule {
    TT_NO_RULE,
    TT_SUM,
    TT_DIFFERENCE,
    TT_PRODUCT,
    TT_SHIFT,
    TT_QUOTIENT,
    TT_REMAINDER,
    TT_BELOW, /* a comparison that tells a < b from the rest */
    TT_ABOVE,
    TT_EQUAL,
    TT_LEAST,
    TT_GREATEST,
    TT_CHOICE,
    TT_SIGNED_CAST,
    TT_UNSIGNED_CAST
} tt_rule;

typedef struct tt_function {
    const char *name;
    /* C, in which $0 to $2 are the arguments. For the type of $0, $U is the unsigned one, $N its
     * bits, $f the suffix of libm's functions and $W that of maths.h's. $T is the result's type. */
    const char *expression;
    int arity;
    tt_domain domain;
    tt_rule rule;
    /* 0, or the cairn_primitive whose loop computes it for F64, and also for F32 if there is no
     * expression. */
    int primitive;
} tt_function;

/* NULL if there is none. */
const tt_function *cairn_tt_function(const char *name);

static inline bool tt_calls_library(const tt_function *function, tt_element element) {
    return function->primitive && (element == TT_F64 || !function->expression);
}

#endif
