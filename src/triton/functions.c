#include "triton/functions.h"

#include <string.h>

#include "base/arith.h"
#include "ir/program.h"

/* clang-format off */
#define ROW(name, arity, domain, rule, expression) {name, expression, arity, TT_##domain, TT_##rule, 0}
#define FLOAT(name, arity, expression) ROW(name, arity, ON_FLOATS, NO_RULE, expression)
#define SIGNED(name, rule, expression) ROW(name, 2, ON_SIGNED, rule, expression)
#define UNSIGNED(name, arity, expression) ROW(name, arity, ON_UNSIGNED, NO_RULE, expression)
#define INTERNAL(name, arity, expression) ROW(name, arity, INTERNAL, NO_RULE, expression)
#define LIBM_1(name) FLOAT(#name, 1, "__builtin_" #name "$f($0)")
#define LIBM_2(name) FLOAT(#name, 2, "__builtin_" #name "$f($0, $1)")
#define LIBRARY(name, arity, primitive, expression) \
    {name, expression, arity, TT_ON_FLOATS, TT_NO_RULE, CAIRN_P_##primitive}
#define FLOAT8(name, format) \
    INTERNAL("to " name, 1, "maths_to_float8($0, " format ")"), \
    INTERNAL("from " name, 1, "maths_from_float8($0, " format ")")

/* Integer arithmetic wraps round. Division by 0 gives 0, and so does a shift that is too long. */
static const tt_function functions[] = {
    SIGNED("addi", SUM, "($U)$0 + ($U)$1"),
    SIGNED("subi", DIFFERENCE, "($U)$0 - ($U)$1"),
    SIGNED("muli", PRODUCT, "1U * ($U)$0 * ($U)$1"),
    SIGNED("divsi", QUOTIENT, "$1 == 0 ? 0 : $1 == -1 ? -($U)$0 : $0 / $1"),
    SIGNED("remsi", REMAINDER, "$1 == 0 || $1 == -1 ? 0 : $0 % $1"),
    SIGNED("shli", SHIFT, "(($U)$1 < $N ? ($U)$0 : 0U) << ($1 & ($N - 1))"),
    SIGNED("shrsi", NO_RULE, "$0 >> (($U)$1 < $N ? $1 : $N - 1)"),
    SIGNED("minsi", LEAST, "$0 < $1 ? $0 : $1"),
    SIGNED("maxsi", GREATEST, "$0 > $1 ? $0 : $1"),
    SIGNED("cmpi slt", BELOW, "$0 < $1"),
    SIGNED("cmpi sge", BELOW, "$0 >= $1"),
    SIGNED("cmpi sgt", ABOVE, "$0 > $1"),
    SIGNED("cmpi sle", ABOVE, "$0 <= $1"),
    ROW("absi", 1, ON_SIGNED, NO_RULE, "$0 < 0 ? -($U)$0 : ($U)$0"),
    ROW("cmpi eq", 2, ON_BITS, EQUAL, "$0 == $1"),
    ROW("cmpi ne", 2, ON_BITS, EQUAL, "$0 != $1"),
    ROW("andi", 2, ON_BITS, NO_RULE, "$0 & $1"),
    ROW("ori", 2, ON_BITS, NO_RULE, "$0 | $1"),
    ROW("xori", 2, ON_BITS, NO_RULE, "$0 ^ $1"),
    UNSIGNED("divui", 2, "$1 == 0 ? 0 : ($U)$0 / ($U)$1"),
    UNSIGNED("remui", 2, "$1 == 0 ? 0 : ($U)$0 % ($U)$1"),
    UNSIGNED("shrui", 2, "(($U)$1 < $N ? ($U)$0 : 0U) >> ($1 & ($N - 1))"),
    UNSIGNED("minui", 2, "($U)$0 < ($U)$1 ? $0 : $1"),
    UNSIGNED("maxui", 2, "($U)$0 > ($U)$1 ? $0 : $1"),
    UNSIGNED("cmpi ult", 2, "($U)$0 < ($U)$1"),
    UNSIGNED("cmpi ule", 2, "($U)$0 <= ($U)$1"),
    UNSIGNED("cmpi ugt", 2, "($U)$0 > ($U)$1"),
    UNSIGNED("cmpi uge", 2, "($U)$0 >= ($U)$1"),
    UNSIGNED("mulhiui", 2, "$N == 64 ? maths_multiply_high($0, $1) : (U64)($U)$0 * ($U)$1 >> $N % 64"),
    UNSIGNED("popc", 1, "__builtin_popcountll(($U)$0)"),
    UNSIGNED("clz", 1, "$0 == 0 ? $N : __builtin_clzll(($U)$0) - (64 - $N)"),
    UNSIGNED("ffs", 1, "__builtin_ffsll($0)"),
    UNSIGNED("brev", 1, "reverse_bits(($U)$0) >> (64 - $N)"),

    FLOAT("addf", 2, "$0 + $1"),
    FLOAT("subf", 2, "$0 - $1"),
    FLOAT("mulf", 2, "$0 * $1"),
    FLOAT("divf", 2, "$0 / $1"),
    FLOAT("precise_divf", 2, "$0 / $1"),
    FLOAT("remf", 2, "__builtin_fmod$f($0, $1)"),
    FLOAT("negf", 1, "-$0"),
    FLOAT("absf", 1, "__builtin_fabs$f($0)"),
    FLOAT("fma", 3, "__builtin_fma$f($0, $1, $2)"),
    FLOAT("maximumf", 2, "(($0 < $1) | ($1 != $1)) ? $1 : $0"),
    FLOAT("minimumf", 2, "(($0 > $1) | ($1 != $1)) ? $1 : $0"),
    FLOAT("maxnumf", 2, "(($0 < $1) | ($0 != $0)) ? $1 : $0"),
    FLOAT("minnumf", 2, "(($0 > $1) | ($0 != $0)) ? $1 : $0"),
    FLOAT("cmpf oeq", 2, "$0 == $1"),
    FLOAT("cmpf ogt", 2, "$0 > $1"),
    FLOAT("cmpf oge", 2, "$0 >= $1"),
    FLOAT("cmpf olt", 2, "$0 < $1"),
    FLOAT("cmpf ole", 2, "$0 <= $1"),
    FLOAT("cmpf one", 2, "($0 < $1) | ($0 > $1)"),
    FLOAT("cmpf ord", 2, "($0 == $0) & ($1 == $1)"),
    FLOAT("cmpf ueq", 2, "!(($0 < $1) | ($0 > $1))"),
    FLOAT("cmpf ugt", 2, "!($0 <= $1)"),
    FLOAT("cmpf uge", 2, "!($0 < $1)"),
    FLOAT("cmpf ult", 2, "!($0 >= $1)"),
    FLOAT("cmpf ule", 2, "!($0 > $1)"),
    FLOAT("cmpf une", 2, "$0 != $1"),
    FLOAT("cmpf uno", 2, "($0 != $0) | ($1 != $1)"),
    FLOAT("precise_sqrt", 1, "__builtin_sqrt$f($0)"),
    FLOAT("rsqrt", 1, "1 / __builtin_sqrt$f($0)"),
    FLOAT("log", 1, "maths_log$W($0)"),
    FLOAT("log1p", 1, "maths_log1p$W($0)"),
    FLOAT("erfinv", 1, "maths_erfinv($0)"),
    LIBM_1(sqrt), LIBM_1(cbrt), LIBM_1(floor), LIBM_1(ceil), LIBM_1(trunc), LIBM_1(rint),
    LIBM_1(round), LIBM_1(exp10), LIBM_1(logb), LIBM_1(asinh), LIBM_1(acosh), LIBM_1(atanh),
    LIBM_1(tgamma), LIBM_1(j0), LIBM_1(j1), LIBM_1(y0), LIBM_1(y1),
    LIBM_2(fmod), LIBM_2(remainder), LIBM_2(copysign), LIBM_2(fdim),
    LIBRARY("exp", 1, EXP, "maths_exp($0)"),
    LIBRARY("exp2", 1, EXP2, "power_of_two($0)"),
    LIBRARY("expm1", 1, EXPM1, "maths_expm1($0)"),
    LIBRARY("tanh", 1, TANH, "maths_tanh($0)"),
    LIBRARY("erf", 1, ERF, "maths_erf($0)"),
    LIBRARY("erfc", 1, ERFC, "maths_erfc($0)"),
    LIBRARY("asin", 1, ASIN, "maths_asin($0)"),
    LIBRARY("acos", 1, ACOS, "maths_acos($0)"),
    LIBRARY("atan", 1, ATAN, "maths_atan($0)"),
    LIBRARY("hypot", 2, HYPOT, "maths_hypot($0, $1)"),
    LIBRARY("sinh", 1, SINH, "__builtin_sinhf($0)"),
    LIBRARY("cosh", 1, COSH, "__builtin_coshf($0)"),
    LIBRARY("log2", 1, LOG2, NULL),
    LIBRARY("log10", 1, LOG10, NULL),
    LIBRARY("lgamma", 1, LGAMMA, NULL),
    LIBRARY("sin", 1, SIN, NULL),
    LIBRARY("cos", 1, COS, NULL),
    LIBRARY("tan", 1, TAN, NULL),
    LIBRARY("atan2", 2, ATAN2, NULL),
    LIBRARY("pow", 2, POW, NULL),
    LIBRARY("nextafter", 2, NEXTAFTER, NULL),

    ROW("select", 3, INTERNAL, CHOICE, "choose_$T($0, $1, $2)"),
    ROW("cast", 1, INTERNAL, SIGNED_CAST, "$0"),
    ROW("cast unsigned", 1, INTERNAL, UNSIGNED_CAST, "($U)$0"),
    INTERNAL("to i1", 1, "$0 & 1"),
    /* As in eager mode, a float that the integer cannot hold becomes its least value. */
    INTERNAL("to i32", 1, "__builtin_fabs$f($0) < 0x1p31F ? $0 : -0x1p31F"),
    INTERNAL("to i64", 1, "__builtin_fabs$f($0) < 0x1p63F ? $0 : -0x1p63F"),
    INTERNAL("to u64", 1, "(U64)($0 > 0 && $0 < 0x1p64F ? $0 : 0)"),
    INTERNAL("to bits", 1, "maths_bits$W($0)"),
    INTERNAL("from 64 bits", 1, "maths_double($0)"),
    INTERNAL("from 32 bits", 1, "maths_float($0)"),
    INTERNAL("to f16", 1, "maths_to_f16($0)"),
    INTERNAL("from f16", 1, "maths_from_f16($0)"),
    INTERNAL("to bf16", 1, "maths_to_bf16($0)"),
    INTERNAL("from bf16", 1, "maths_from_bf16($0)"),
    INTERNAL("through bf16", 1, "maths_round_to_bf16($0)"),
    FLOAT8("f8E4M3FN", "3, 7, 0x7E"),
    FLOAT8("f8E5M2", "2, 15, 0x7C"),
    FLOAT8("f8E4M3FNUZ", "3, 8, 0x80"),
    FLOAT8("f8E5M2FNUZ", "2, 16, 0x80"),
    /* For atomics, whose first argument is what the memory holds. */
    INTERNAL("add f16", 2, "maths_to_f16(maths_from_f16($0) + maths_from_f16($1))"),
    INTERNAL("add bf16", 2, "maths_to_bf16(maths_from_bf16($0) + maths_from_bf16($1))"),
    INTERNAL("exchange", 2, "$1"),
    INTERNAL("compare and swap", 3, "$0 == $2 ? $1 : $0"),
};
/* clang-format on */

const tt_function *cairn_tt_function(const char *name) {
    for (int i = 0; i < CAIRN_LENGTH(functions); i++)
        if (functions[i].name[0] == name[0] && strcmp(functions[i].name, name) == 0)
            return &functions[i];
    return NULL;
}
