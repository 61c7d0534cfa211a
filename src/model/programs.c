/* A file has only the builder's calls. It leaves out EXPAND, which the builder adds, and all that
 * analysis works out. It names primitives, so that their table may change its order. */
#include "model/programs.h"

#include <string.h>

#include "ir/builder.h"

enum { NO_VALUE = -1 };

static const char *const names[] = {
#define PRIMITIVE(name, arity) #name,
#include "ir/primitives.def"
    [CAIRN_P_CONSTANT] = "CONSTANT", [CAIRN_P_SCALAR] = "SCALAR", [CAIRN_P_LOAD] = "LOAD",
    [CAIRN_P_STORE] = "STORE",       [CAIRN_P_INDEX] = "INDEX",   [CAIRN_P_RANDOM] = "RANDOM",
    [CAIRN_P_NARROW] = "NARROW",     [CAIRN_P_REDUCE] = "REDUCE", [CAIRN_P_CHECK] = "CHECK"};

_Static_assert(CAIRN_F64 == 3 && CAIRN_PER_POINT == 2 && CAIRN_REDUCE_MIN == 3,
               "model files hold these numbers");

static void code_primitive(cairn_words *words, uint8_t *primitive) {
    const char *name = names[*primitive];
    cairn_code_text(words, &name);
    for (int i = 0; i < CAIRN_LENGTH(names); i++) {
        if (names[i] && strcmp(name, names[i]) == 0) {
            *primitive = (uint8_t)i;
            return;
        }
    }
    if (words->status == CAIRN_OK)
        words->status = CAIRN_FAIL(CAIRN_INVALID_ARGUMENT, "there is no primitive \"%s\"", name);
}

static int most_detail(int primitive) {
    if (primitive == CAIRN_P_REDUCE)
        return CAIRN_REDUCER_COUNT - 1;
    return primitive == CAIRN_P_RANDOM ? UINT8_MAX - 1 : CAIRN_DTYPE_COUNT - 1;
}

/* It is the program's step number `position`, and its arguments are earlier steps. */
static void code_step(cairn_words *words, int position, cairn_instruction *step,
                      cairn_failure *failure) {
    code_primitive(words, &step->primitive);
    CAIRN_CODE(words, step->type, "a value's type", 0, CAIRN_TYPE_COUNT - 1);
    CAIRN_CODE(words, step->level, "a value's level", CAIRN_PER_OP, CAIRN_PER_POINT);
    CAIRN_CODE(words, step->number, "an operand's number", 0, CAIRN_MAX_SCALARS - 1);
    CAIRN_CODE(words, step->detail, "an instruction's detail", 0, most_detail(step->primitive));
    CAIRN_CODE(words, step->arity, "an instruction's arity", 0, 3);
    for (int k = 0; k < step->arity; k++)
        CAIRN_CODE(words, step->arguments[k], "an instruction's argument", 0, position - 1);
    if (step->primitive == CAIRN_P_CONSTANT)
        cairn_code_bits(words, &step->constant, sizeof step->constant);
    if (step->primitive == CAIRN_P_CHECK) {
        CAIRN_CODE(words, failure->status, "a check's status", CAIRN_OUT_OF_RANGE, CAIRN_BAD_VALUE);
        cairn_code_text(words, &failure->message);
    }
}

void cairn_write_program(cairn_words *words, const cairn_program *program) {
    uint8_t positions[CAIRN_MAX_INSTRUCTIONS] = {0};
    int count = 0;
    for (int i = 0; i < program->length; i++) {
        const cairn_instruction *own = &program->instructions[i];
        positions[i] =
            own->primitive == CAIRN_P_EXPAND ? positions[own->arguments[0]] : (uint8_t)count++;
    }
    cairn_code_count(words, "a program's length", &count, CAIRN_MAX_INSTRUCTIONS);
    for (int i = 0; i < program->length; i++) {
        cairn_instruction step = program->instructions[i];
        cairn_failure failure =
            step.primitive == CAIRN_P_CHECK ? *step.failure : (cairn_failure){0};
        for (int k = 0; k < step.arity; k++)
            step.arguments[k] = positions[step.arguments[k]];
        if (step.primitive != CAIRN_P_EXPAND)
            code_step(words, positions[i], &step, &failure);
    }
}

static bool is_well_formed(const cairn_instruction *step) {
    if (step->primitive < CAIRN_ARITHMETIC_COUNT)
        return step->arity == cairn_primitive_arity(step->primitive);
    if (step->primitive == CAIRN_P_SCALAR)
        return step->arity == 0 && cairn_type_bytes(step->type) == sizeof(cairn_word);
    if (step->primitive == CAIRN_P_RANDOM)
        return step->arity <= 1;
    return step->arity == (step->primitive == CAIRN_P_STORE || step->primitive > CAIRN_P_RANDOM);
}

static cairn_ssa build(cairn_builder *builder, const cairn_instruction *step, const cairn_ssa *of) {
    switch (step->primitive) {
    case CAIRN_P_CONSTANT:
        return cairn_type_is_float(step->type)
                   ? cairn_build_real(builder, step->constant.real, step->type)
                   : cairn_build_integer(builder, step->constant.integer, step->type);
    case CAIRN_P_SCALAR:
        return cairn_build_scalar(builder, step->number, step->type);
    case CAIRN_P_LOAD:
        return cairn_build_load(builder, step->number, step->detail, step->level);
    case CAIRN_P_STORE:
        cairn_build_store(builder, step->number, step->detail, step->level, of[0]);
        return NO_VALUE;
    case CAIRN_P_INDEX:
        return cairn_build_index(builder, step->number);
    case CAIRN_P_RANDOM:
        return step->arity ? cairn_build_seeded(builder, step->number, step->detail, of[0])
                           : cairn_build_random(builder, step->number, step->detail);
    case CAIRN_P_NARROW:
        return cairn_build_convert(builder, of[0], step->detail);
    case CAIRN_P_REDUCE:
        return cairn_build_reduce(builder, step->detail, of[0]);
    case CAIRN_P_CHECK:
        cairn_build_check(builder, of[0], step->failure);
        return NO_VALUE;
    default:
        return cairn_build_apply(builder, step->primitive, of[0], of[1], of[2]);
    }
}

static cairn_status read_step(cairn_words *words, cairn_builder *builder, cairn_ssa *values,
                              int position, cairn_list *failures) {
    cairn_instruction step = {0};
    cairn_failure failure = {0};
    cairn_ssa arguments[3] = {0};
    code_step(words, position, &step, &failure);
    CAIRN_TRY(words->status);
    bool is_sound = is_well_formed(&step);
    for (int k = 0; k < step.arity; k++) {
        arguments[k] = values[step.arguments[k]];
        is_sound &= arguments[k] != NO_VALUE;
    }
    CAIRN_REQUIRE(is_sound, "a program's %s has the wrong arguments", names[step.primitive]);
    if (step.primitive == CAIRN_P_CHECK) {
        cairn_failure *kept = malloc(sizeof *kept);
        CAIRN_TRY(cairn_list_adopt(failures, kept));
        *kept = failure;
        step.failure = kept;
    }
    values[position] = build(builder, &step, arguments);
    CAIRN_REQUIRE(!builder->mistake, "a program is unsound: %s", builder->mistake);
    return CAIRN_OK;
}

static cairn_status read_program(cairn_words *words, cairn_list *programs, cairn_list *failures) {
    cairn_builder builder = {0};
    cairn_ssa values[CAIRN_MAX_INSTRUCTIONS] = {0};
    cairn_program *program = NULL;
    int count = 0;
    cairn_code_count(words, "a program's length", &count, CAIRN_MAX_INSTRUCTIONS);
    CAIRN_TRY(words->status);
    for (int position = 0; position < count; position++)
        CAIRN_TRY(read_step(words, &builder, values, position, failures));
    CAIRN_TRY(cairn_build_finish(&builder, &program));
    return cairn_list_adopt(programs, program);
}

void cairn_read_program(cairn_words *words, cairn_list *programs, cairn_list *failures) {
    cairn_words_note(words, read_program(words, programs, failures));
}
