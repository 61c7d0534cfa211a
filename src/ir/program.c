#include "ir/program.h"

#include "base/arith.h"

bool cairn_primitive_result(cairn_primitive primitive, cairn_type type, cairn_type *result) {
    /* One more than the result's type, so that 0 means undefined. */
    static const uint8_t results[CAIRN_ARITHMETIC_COUNT][CAIRN_TYPE_COUNT] = {
#define FORM(name, type, result, expression) [CAIRN_P_##name][CAIRN_##type] = CAIRN_##result + 1,
#define LIBRARY(name, type, arity, function) [CAIRN_P_##name][CAIRN_##type] = CAIRN_##type + 1,
#include "ir/primitives.def"
    };
    if (!results[primitive][type])
        return false;
    *result = (cairn_type)(results[primitive][type] - 1);
    return true;
}

int cairn_primitive_arity(cairn_primitive primitive) {
    static const uint8_t arities[CAIRN_ARITHMETIC_COUNT] = {
#define PRIMITIVE(name, arity) [CAIRN_P_##name] = (arity),
#include "ir/primitives.def"
    };
    return arities[primitive];
}

static bool has_effect(const cairn_instruction *instruction) {
    return instruction->primitive == CAIRN_P_STORE || instruction->primitive == CAIRN_P_CHECK;
}

/* Also moves the stores to the end, which is what puts every load before them. */
static void drop_unused(cairn_program *program) {
    bool used[CAIRN_MAX_INSTRUCTIONS] = {false};
    for (int i = program->length - 1; i >= 0; i--) {
        const cairn_instruction *instruction = &program->instructions[i];
        used[i] |= has_effect(instruction);
        for (int k = 0; used[i] && k < instruction->arity; k++)
            used[instruction->arguments[k]] = true;
    }
    cairn_instruction stores[CAIRN_MAX_INSTRUCTIONS];
    uint8_t moved_to[CAIRN_MAX_INSTRUCTIONS] = {0};
    int length = 0;
    int store_count = 0;
    for (int i = 0; i < program->length; i++) {
        if (!used[i])
            continue;
        cairn_instruction instruction = program->instructions[i];
        for (int k = 0; k < instruction.arity; k++)
            instruction.arguments[k] = moved_to[instruction.arguments[k]];
        moved_to[i] = (uint8_t)length;
        if (instruction.primitive == CAIRN_P_STORE)
            stores[store_count++] = instruction;
        else
            program->instructions[length++] = instruction;
    }
    for (int i = 0; i < store_count; i++)
        program->instructions[length++] = stores[i];
    program->length = length;
}

static void raise_to(int *count, int value) {
    *count = (int)cairn_max(*count, value);
}

static void count_needs(cairn_program *program) {
    program->sweep_count = 1;
    program->point_bytes = 4;
    for (int i = 0; i < program->length; i++) {
        cairn_instruction *instruction = &program->instructions[i];
        int depth = 0;
        for (int k = 0; k < instruction->arity; k++)
            raise_to(&depth, program->instructions[instruction->arguments[k]].depth);
        switch (instruction->primitive) {
        case CAIRN_P_REDUCE:
            instruction->number = (uint8_t)program->reduction_count++;
            raise_to(&program->sweep_count, ++depth + 1);
            break;
        case CAIRN_P_CHECK:
            program->has_checks = true;
            break;
        case CAIRN_P_SCALAR:
            raise_to(&program->scalar_count, instruction->number + 1);
            break;
        case CAIRN_P_RANDOM:
            program->random_count++;
            raise_to(&program->draw_count, instruction->arity ? 0 : instruction->detail + 1);
            __attribute__((fallthrough));
        case CAIRN_P_LOAD:
        case CAIRN_P_STORE:
        case CAIRN_P_INDEX:
            raise_to(&program->operand_count, instruction->number + 1);
            break;
        default:
            break;
        }
        instruction->depth = (uint8_t)depth;
        if (instruction->level == CAIRN_PER_POINT)
            raise_to(&program->point_bytes, (int)cairn_type_bytes(instruction->type));
    }
}

/* Stores wait for the last sweep that loads, and for the reductions that they need. */
static int storing_sweep(const cairn_program *program) {
    int sweep = (int)cairn_max(program->sweep_count - 2, 0);
    for (int i = 0; i < program->length; i++) {
        const cairn_instruction *instruction = &program->instructions[i];
        if (has_effect(instruction) && instruction->level == CAIRN_PER_POINT)
            raise_to(&sweep, instruction->depth);
    }
    return sweep;
}

/* A row too long for the registers is read once for each depth of reduction, and perhaps once more
 * to store. */
static void assign_sweeps(cairn_program *program) {
    int last = storing_sweep(program);
    for (int i = program->length - 1; i >= 0; i--) {
        cairn_instruction *instruction = &program->instructions[i];
        if (instruction->primitive == CAIRN_P_REDUCE)
            instruction->sweeps = (uint16_t)(1U << (instruction->depth - 1));
        else if (instruction->level != CAIRN_PER_POINT)
            continue;
        else if (has_effect(instruction))
            instruction->sweeps = (uint16_t)(1U << last);
        for (int k = 0; k < instruction->arity; k++) {
            cairn_instruction *argument = &program->instructions[instruction->arguments[k]];
            if (argument->level == CAIRN_PER_POINT)
                argument->sweeps |= instruction->sweeps;
        }
    }
}

static void find_last_uses(const cairn_program *program, int last_use[CAIRN_MAX_INSTRUCTIONS]) {
    for (int i = 0; i < program->length; i++) {
        last_use[i] = i;
        for (int k = 0; k < program->instructions[i].arity; k++)
            last_use[program->instructions[i].arguments[k]] = i;
    }
}

/* An output may be an input too. So a load is read in place only if no store comes before its last
 * use, and only the last instruction before the stores may write straight to memory. */
static void allow_in_place(cairn_program *program, const int *last_use) {
    int first_store = program->length;
    while (first_store > 0 && program->instructions[first_store - 1].primitive == CAIRN_P_STORE)
        first_store--;
    bool single_store = first_store == program->length - 1;
    bool claimed = false;
    for (int i = 0; i < program->length; i++) {
        cairn_instruction *instruction = &program->instructions[i];
        if (instruction->level != CAIRN_PER_POINT)
            continue;
        if (instruction->primitive == CAIRN_P_LOAD)
            instruction->in_place = last_use[i] < first_store || single_store;
        if (instruction->primitive == CAIRN_P_STORE && !claimed) {
            int maker = instruction->arguments[0];
            instruction->in_place = maker == first_store - 1 &&
                                    program->instructions[maker].primitive < CAIRN_ARITHMETIC_COUNT;
            claimed = instruction->in_place;
        }
    }
}

/* Per-point registers are large, so they are reused; a result never shares one with an argument. */
static void assign_registers(cairn_program *program, const int *last_use) {
    int busy_until[CAIRN_MAX_INSTRUCTIONS] = {0};
    for (int i = 0; i < program->length; i++) {
        cairn_instruction *instruction = &program->instructions[i];
        if (has_effect(instruction))
            continue;
        instruction->invariant =
            instruction->primitive == CAIRN_P_EXPAND && instruction->level == CAIRN_PER_POINT &&
            program->instructions[instruction->arguments[0]].level == CAIRN_PER_OP;
        int *count = &program->registers[instruction->level];
        int reg = *count;
        if (instruction->level == CAIRN_PER_POINT) {
            for (int old = *count - 1; old >= 0 && !instruction->invariant; old--)
                if (busy_until[old] < i)
                    reg = old;
            busy_until[reg] = instruction->invariant ? program->length : last_use[i];
        }
        raise_to(count, reg + 1);
        instruction->reg = (uint8_t)reg;
    }
}

static bool is_plain(const cairn_program *program) {
    for (int i = 0; i < program->length; i++) {
        const cairn_instruction *instruction = &program->instructions[i];
        int primitive = instruction->primitive;
        if (instruction->level == CAIRN_PER_ROW || primitive == CAIRN_P_INDEX ||
            primitive == CAIRN_P_RANDOM || primitive == CAIRN_P_CHECK ||
            (primitive == CAIRN_P_STORE && instruction->level != CAIRN_PER_POINT))
            return false;
    }
    return true;
}

void cairn_analyze_program(cairn_program *program) {
    int last_use[CAIRN_MAX_INSTRUCTIONS] = {0};
    drop_unused(program);
    count_needs(program);
    assign_sweeps(program);
    find_last_uses(program, last_use);
    allow_in_place(program, last_use);
    assign_registers(program, last_use);
    program->is_plain = is_plain(program);
}
