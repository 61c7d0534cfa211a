#include "compiler/simplify.h"

#include <math.h>

#include "base/arith.h"

cairn_ssa cairn_draft_scalar(cairn_draft *draft, cairn_word word, cairn_type type) {
    if (draft->scalar_count < CAIRN_MAX_SCALARS)
        draft->scalars[draft->scalar_count] = word;
    return cairn_build_scalar(&draft->builder, draft->scalar_count++, type);
}

static const cairn_instruction *definition_of(const cairn_draft *draft, cairn_ssa value) {
    const cairn_instruction *definition = &draft->builder.instructions[value];
    while (definition->primitive == CAIRN_P_EXPAND)
        definition = &draft->builder.instructions[definition->arguments[0]];
    return definition;
}

static bool is_power_of_two(double value, int least, int most) {
    int exponent = 0;
    return fabs(frexp(value, &exponent)) == 0.5 && exponent - 1 >= least && exponent - 1 <= most;
}

/* Whether the value is known at compile time. A cast counts only if it cannot change the number, so
 * no rounding has to be imitated. */
static bool is_known(const cairn_draft *draft, cairn_ssa value, double *out) {
    const cairn_instruction *definition = definition_of(draft, value);
    if (definition->primitive == CAIRN_P_CONSTANT || definition->primitive == CAIRN_P_SCALAR) {
        cairn_word word = definition->primitive == CAIRN_P_SCALAR
                              ? draft->scalars[definition->number]
                              : definition->constant;
        bool real = cairn_type_is_float(definition->type);
        *out = real ? word.real : (double)word.integer;
        if (!real)
            return cairn_dtype_holds_range(CAIRN_INT32, word.integer, word.integer);
    } else {
        bool casts =
            (definition->primitive >= CAIRN_P_TO_I32 && definition->primitive <= CAIRN_P_TO_F64) ||
            definition->primitive == CAIRN_P_NARROW;
        if (!casts || !is_known(draft, definition->arguments[0], out))
            return false;
    }
    if (!cairn_type_is_float(definition->type))
        return !signbit(*out) && (*out == 0 || *out == 1);
    if (definition->primitive == CAIRN_P_NARROW && definition->detail == CAIRN_FLOAT16)
        return *out == 0 || is_power_of_two(*out, -14, 15);
    return *out == 0 || definition->type == CAIRN_F64 || is_power_of_two(*out, -126, 127);
}

static bool is_number(const cairn_draft *draft, cairn_ssa value, double number) {
    double known = 0;
    if (!is_known(draft, value, &known))
        return false;
    return cairn_type_is_float(cairn_type_of(&draft->builder, value))
               ? cairn_same_bits(known, number)
               : known == number;
}

static cairn_ssa apply(cairn_draft *draft, cairn_primitive primitive, cairn_ssa a, cairn_ssa b) {
    return cairn_draft_apply(draft, primitive, (const cairn_ssa[]){a, b, 0});
}

/* The reciprocal stays a scalar, so that the generated code does not depend on its value. */
static cairn_ssa divide(cairn_draft *draft, cairn_ssa a, cairn_ssa b) {
    cairn_type type = cairn_type_of(&draft->builder, a);
    int range = type == CAIRN_F32 ? 126 : 1022;
    double divisor = 0;
    if (!cairn_type_is_float(type) || draft->scalar_count >= CAIRN_MAX_SCALARS ||
        !is_known(draft, b, &divisor) || !is_power_of_two(divisor, -range, range))
        return cairn_build_apply(&draft->builder, CAIRN_P_DIV, a, b, 0);
    cairn_ssa reciprocal = cairn_draft_scalar(draft, (cairn_word){.real = 1 / divisor}, CAIRN_F64);
    return apply(draft, CAIRN_P_MUL, a, cairn_build_cast(&draft->builder, reciprocal, type));
}

cairn_ssa cairn_draft_apply(cairn_draft *draft, cairn_primitive primitive, const cairn_ssa *given) {
    const cairn_instruction *first = definition_of(draft, given[0]);
    cairn_ssa a = given[0];
    cairn_ssa b = given[1];
    switch (primitive) {
    case CAIRN_P_ADD: /* +0 would turn -0 into +0 */
    case CAIRN_P_MUL:
        for (int k = 0; k < 2; k++)
            if (is_number(draft, given[k], primitive == CAIRN_P_ADD ? -0.0 : 1))
                return given[1 - k];
        break;
    case CAIRN_P_SUB:
        if (is_number(draft, b, 0))
            return a;
        break;
    case CAIRN_P_DIV:
        return is_number(draft, b, 1) ? a : divide(draft, a, b);
    case CAIRN_P_FMA:
        for (int k = 0; k < 2; k++)
            if (is_number(draft, given[k], 1))
                return apply(draft, CAIRN_P_ADD, given[1 - k], given[2]);
        break;
    case CAIRN_P_NEG:
        if (first->primitive == CAIRN_P_NEG)
            return first->arguments[0];
        break;
    case CAIRN_P_TO_F32:
    case CAIRN_P_TO_I32: /* a widening cast and its inverse cancel */
        if (first->primitive == (primitive == CAIRN_P_TO_F32 ? CAIRN_P_TO_F64 : CAIRN_P_TO_I64) &&
            cairn_type_of(&draft->builder, first->arguments[0]) ==
                (primitive == CAIRN_P_TO_F32 ? CAIRN_F32 : CAIRN_I32))
            return first->arguments[0];
        break;
    default:
        break;
    }
    return cairn_build_apply(&draft->builder, primitive, a, b, given[2]);
}

cairn_ssa cairn_draft_convert(cairn_draft *draft, cairn_ssa value, cairn_dtype dtype) {
    const cairn_instruction *definition = definition_of(draft, value);
    if (definition->primitive == CAIRN_P_NARROW && definition->detail == dtype)
        return value;
    return cairn_build_convert(&draft->builder, value, dtype);
}

/* A reduction accumulates in 64 bits anyway, so a cast to float64 before it is dropped. */
cairn_ssa cairn_draft_reduce(cairn_draft *draft, cairn_reducer reducer, cairn_ssa value) {
    const cairn_instruction *definition = definition_of(draft, value);
    if (definition->primitive == CAIRN_P_TO_F64 &&
        cairn_type_of(&draft->builder, definition->arguments[0]) == CAIRN_F32)
        value = definition->arguments[0];
    return cairn_build_reduce(&draft->builder, reducer, value);
}
