/* Writing programs. A mistake is kept in the builder, and reported by cairn_build_finish. */
#ifndef CAIRN_IR_BUILDER_H
#define CAIRN_IR_BUILDER_H

#include "ir/program.h"

/* Zero is its initial state. */
typedef struct cairn_builder {
    int length;
    const char *mistake;
    cairn_instruction instructions[CAIRN_MAX_INSTRUCTIONS];
} cairn_builder;

static inline cairn_type cairn_type_of(const cairn_builder *builder, cairn_ssa value) {
    return (cairn_type)builder->instructions[value].type;
}

cairn_ssa cairn_build_real(cairn_builder *builder, double value, cairn_type type);
cairn_ssa cairn_build_integer(cairn_builder *builder, int64_t value, cairn_type type);

/* `type` is F64 or I64, as the op's word holds it. */
cairn_ssa cairn_build_scalar(cairn_builder *builder, int number, cairn_type type);

/* The operand must not vary along the axes that `level` leaves out. */
cairn_ssa cairn_build_load(cairn_builder *builder, int number, cairn_dtype dtype,
                           cairn_level level);
cairn_ssa cairn_build_store(cairn_builder *builder, int number, cairn_dtype dtype,
                            cairn_level level, cairn_ssa value);

cairn_ssa cairn_build_index(cairn_builder *builder, int number);
cairn_ssa cairn_build_random(cairn_builder *builder, int number, int draw);
cairn_ssa cairn_build_seeded(cairn_builder *builder, int number, int draw, cairn_ssa seed);

/* Arguments past the primitive's arity are ignored. The rest must agree in type. */
cairn_ssa cairn_build_apply(cairn_builder *builder, cairn_primitive primitive, cairn_ssa a,
                            cairn_ssa b, cairn_ssa c);
cairn_ssa cairn_build_cast(cairn_builder *builder, cairn_ssa value, cairn_type type);

/* The value that a tensor of this dtype would hold, with its rounding or wrapping. */
cairn_ssa cairn_build_convert(cairn_builder *builder, cairn_ssa value, cairn_dtype dtype);

/* The result has the 64-bit type of the value's kind. */
cairn_ssa cairn_build_reduce(cairn_builder *builder, cairn_reducer reducer, cairn_ssa value);

/* `failure` must be static. */
void cairn_build_check(cairn_builder *builder, cairn_ssa condition, const cairn_failure *failure);

/* The caller owns the program, and may end it with free(). */
cairn_status cairn_build_finish(const cairn_builder *builder, cairn_program **out);

#endif
