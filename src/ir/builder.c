#include "ir/builder.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

static cairn_ssa note_mistake(cairn_builder *builder, const char *mistake) {
    if (!builder->mistake)
        builder->mistake = mistake;
    return 0;
}

static bool same_instruction(const cairn_instruction *a, const cairn_instruction *b) {
    return a->primitive == b->primitive && a->type == b->type && a->level == b->level &&
           a->number == b->number && a->detail == b->detail &&
           a->constant.integer == b->constant.integer &&
           memcmp(a->arguments, b->arguments, sizeof a->arguments) == 0;
}

/* A value that the program already has is shared. */
static cairn_ssa append(cairn_builder *builder, cairn_instruction instruction) {
    for (int i = 0; i < builder->length; i++)
        if (same_instruction(&builder->instructions[i], &instruction))
            return i;
    if (builder->length == CAIRN_MAX_INSTRUCTIONS)
        return note_mistake(builder, "it has too many instructions");
    builder->instructions[builder->length] = instruction;
    return builder->length++;
}

static cairn_instruction source(cairn_primitive primitive, cairn_type type, cairn_level level) {
    return (cairn_instruction){
        .primitive = (uint8_t)primitive, .type = (uint8_t)type, .level = (uint8_t)level};
}

/* An instruction of one argument, with that argument's type and level. */
static cairn_instruction following(const cairn_builder *builder, cairn_primitive primitive,
                                   cairn_ssa value) {
    const cairn_instruction *made = &builder->instructions[value];
    cairn_instruction instruction = source(primitive, made->type, made->level);
    instruction.arity = 1;
    instruction.arguments[0] = (uint8_t)value;
    return instruction;
}

static cairn_ssa append_numbered(cairn_builder *builder, cairn_instruction instruction, int number,
                                 int detail) {
    int limit =
        instruction.primitive == CAIRN_P_SCALAR ? CAIRN_MAX_SCALARS : CAIRN_MAX_KERNEL_OPERANDS;
    if (number < 0 || number >= limit)
        return note_mistake(builder, "it has too many operands or scalars");
    instruction.number = (uint8_t)number;
    instruction.detail = (uint8_t)detail;
    return append(builder, instruction);
}

static cairn_ssa at_level(cairn_builder *builder, cairn_ssa value, cairn_level level) {
    cairn_instruction expand = following(builder, CAIRN_P_EXPAND, value);
    if (expand.level > level)
        return note_mistake(builder, "it stores a value that varies more than its operand");
    if (expand.level == level)
        return value;
    expand.level = (uint8_t)level;
    return append(builder, expand);
}

static cairn_ssa constant(cairn_builder *builder, cairn_word word, cairn_type type) {
    cairn_instruction instruction = source(CAIRN_P_CONSTANT, type, CAIRN_PER_OP);
    instruction.constant = word;
    return append(builder, instruction);
}

cairn_ssa cairn_build_real(cairn_builder *builder, double value, cairn_type type) {
    if (!cairn_type_is_float(type))
        return constant(builder, (cairn_word){.integer = (int64_t)value}, type);
    return constant(builder, (cairn_word){.real = value}, type);
}

cairn_ssa cairn_build_integer(cairn_builder *builder, int64_t value, cairn_type type) {
    if (cairn_type_is_float(type))
        return constant(builder, (cairn_word){.real = (double)value}, type);
    return constant(builder, (cairn_word){.integer = value}, type);
}

cairn_ssa cairn_build_scalar(cairn_builder *builder, int number, cairn_type type) {
    return append_numbered(builder, source(CAIRN_P_SCALAR, type, CAIRN_PER_OP), number, 0);
}

cairn_ssa cairn_build_load(cairn_builder *builder, int number, cairn_dtype dtype,
                           cairn_level level) {
    return append_numbered(builder, source(CAIRN_P_LOAD, cairn_dtype_type(dtype), level), number,
                           (int)dtype);
}

/* Into the type that holds the dtype, but not yet rounded or wrapped to it. */
static cairn_ssa held_as(cairn_builder *builder, cairn_ssa value, cairn_dtype dtype) {
    cairn_type type = cairn_type_of(builder, value);
    if (dtype == CAIRN_BOOL) {
        cairn_primitive maker = builder->instructions[value].primitive;
        if (maker >= CAIRN_P_EQ && maker <= CAIRN_P_LE)
            return value;
        return cairn_build_apply(builder, CAIRN_P_NE, value, cairn_build_integer(builder, 0, type),
                                 0);
    }
    return cairn_build_cast(builder, value, cairn_dtype_type(dtype));
}

cairn_ssa cairn_build_store(cairn_builder *builder, int number, cairn_dtype dtype,
                            cairn_level level, cairn_ssa value) {
    if (level == CAIRN_PER_OP)
        note_mistake(builder, "it stores once for the op, not for each row or point");
    value = at_level(builder, held_as(builder, value, dtype), level);
    return append_numbered(builder, following(builder, CAIRN_P_STORE, value), number, (int)dtype);
}

cairn_ssa cairn_build_index(cairn_builder *builder, int number) {
    return append_numbered(builder, source(CAIRN_P_INDEX, CAIRN_I64, CAIRN_PER_POINT), number, 0);
}

cairn_ssa cairn_build_random(cairn_builder *builder, int number, int draw) {
    return append_numbered(builder, source(CAIRN_P_RANDOM, CAIRN_I32, CAIRN_PER_POINT), number,
                           draw);
}

cairn_ssa cairn_build_seeded(cairn_builder *builder, int number, int draw, cairn_ssa seed) {
    cairn_instruction instruction = following(builder, CAIRN_P_RANDOM, seed);
    if (instruction.type != CAIRN_I64 || instruction.level != CAIRN_PER_OP)
        return note_mistake(builder, "it seeds a draw with something other than one int64");
    instruction.type = CAIRN_I32;
    instruction.level = CAIRN_PER_POINT;
    return append_numbered(builder, instruction, number, draw);
}

cairn_ssa cairn_build_apply(cairn_builder *builder, cairn_primitive primitive, cairn_ssa a,
                            cairn_ssa b, cairn_ssa c) {
    const cairn_ssa arguments[3] = {a, b, c};
    cairn_type type = cairn_type_of(builder, a);
    cairn_type result = type;
    if (!cairn_primitive_result(primitive, type, &result))
        return note_mistake(builder, "it applies a primitive to a type that lacks it");
    cairn_instruction instruction = source(primitive, result, CAIRN_PER_OP);
    instruction.arity = (uint8_t)cairn_min(cairn_primitive_arity(primitive), 3);
    for (int k = 0; k < instruction.arity; k++) {
        const cairn_instruction *argument = &builder->instructions[arguments[k]];
        if (argument->type != (primitive == CAIRN_P_SELECT && k == 2 ? CAIRN_I32 : type))
            return note_mistake(builder, "it mixes types");
        instruction.level = (uint8_t)cairn_max(instruction.level, argument->level);
    }
    for (int k = 0; k < instruction.arity; k++)
        instruction.arguments[k] = (uint8_t)at_level(builder, arguments[k], instruction.level);
    return append(builder, instruction);
}

cairn_ssa cairn_build_cast(cairn_builder *builder, cairn_ssa value, cairn_type type) {
    static const cairn_primitive casts[CAIRN_TYPE_COUNT] = {CAIRN_P_TO_I32, CAIRN_P_TO_I64,
                                                            CAIRN_P_TO_F32, CAIRN_P_TO_F64};
    if (cairn_type_of(builder, value) == type)
        return value;
    return cairn_build_apply(builder, casts[type], value, 0, 0);
}

cairn_ssa cairn_build_convert(cairn_builder *builder, cairn_ssa value, cairn_dtype dtype) {
    const cairn_instruction *maker = &builder->instructions[value];
    if (maker->primitive == CAIRN_P_LOAD && maker->detail == dtype)
        return value;
    value = held_as(builder, value, dtype);
    if (dtype == CAIRN_BOOL || cairn_dtype_bytes(dtype) >= 4)
        return value;
    return append_numbered(builder, following(builder, CAIRN_P_NARROW, value), 0, (int)dtype);
}

cairn_ssa cairn_build_reduce(cairn_builder *builder, cairn_reducer reducer, cairn_ssa value) {
    cairn_instruction instruction =
        following(builder, CAIRN_P_REDUCE, at_level(builder, value, CAIRN_PER_POINT));
    instruction.type = (uint8_t)cairn_type_widened(instruction.type);
    instruction.level = CAIRN_PER_ROW;
    return append_numbered(builder, instruction, 0, (int)reducer);
}

void cairn_build_check(cairn_builder *builder, cairn_ssa condition, const cairn_failure *failure) {
    cairn_instruction instruction = following(builder, CAIRN_P_CHECK, condition);
    if (instruction.type != CAIRN_I32)
        note_mistake(builder, "it checks a value that is not a truth value");
    instruction.failure = failure;
    append(builder, instruction);
}

cairn_status cairn_build_finish(const cairn_builder *builder, cairn_program **out) {
    int reductions = 0;
    for (int i = 0; i < builder->length; i++)
        reductions += builder->instructions[i].primitive == CAIRN_P_REDUCE;
    CAIRN_REQUIRE(!builder->mistake, "cannot build a kernel program: %s", builder->mistake);
    CAIRN_REQUIRE(reductions <= CAIRN_MAX_REDUCTIONS,
                  "cannot build a kernel program: it has too many reductions");
    size_t size = (size_t)builder->length * sizeof(cairn_instruction);
    cairn_program *program = calloc(1, sizeof *program + size);
    if (!program)
        return CAIRN_NO_HEAP("a kernel program");
    program->length = builder->length;
    memcpy(program->instructions, builder->instructions, size);
    cairn_analyze_program(program);
    *out = program;
    return CAIRN_OK;
}
