/* Divides a program into stages. Each instruction of a pass gets a phase: the interpreter has the
 * even ones, and each odd one is a stage. */
#include "cpu/codegen/scheduler.h"

#include <string.h>

#include "cpu/codegen/emit.h"

enum { ABSENT = -1, EVERY_PASS = -1 };

typedef struct divider {
    cairn_program *program;
    const cairn_tiling *tiling;
    int phases[CAIRN_MAX_INSTRUCTIONS];
    int last_phase;
    cairn_schedule *script;
    int length, capacity; /* of its actions */
} divider;

static bool is_from_library(const cairn_program *program, const cairn_instruction *instruction) {
    static const bool listed[CAIRN_ARITHMETIC_COUNT][CAIRN_TYPE_COUNT] = {
#define LIBRARY(name, type, arity, function) [CAIRN_P_##name][CAIRN_##type] = true,
#include "ir/primitives.def"
    };
    return instruction->primitive < CAIRN_ARITHMETIC_COUNT &&
           listed[instruction->primitive][program->instructions[instruction->arguments[0]].type];
}

/* A stage's columns follow one axis. Where they do not, the interpreter moves the elements. */
static bool is_generated(const divider *self, int position) {
    const cairn_instruction *instruction = &self->program->instructions[position];
    if (instruction->level != CAIRN_PER_POINT)
        return instruction->primitive == CAIRN_P_REDUCE;
    if (cairn_names_operand(instruction))
        return self->tiling->across_axes == 1 && instruction->primitive != CAIRN_P_RANDOM;
    return !is_from_library(self->program, instruction);
}

/* Costs no more to make again than to keep, so each stage that needs it makes its own. */
static bool is_free(const divider *self, int position) {
    int primitive = self->program->instructions[position].primitive;
    return is_generated(self, position) &&
           (primitive == CAIRN_P_LOAD || primitive == CAIRN_P_INDEX || primitive == CAIRN_P_EXPAND);
}

static bool is_in_pass(const cairn_instruction *instruction, int pass) {
    return pass == EVERY_PASS ? instruction->level != CAIRN_PER_OP
                              : instruction->passes >> pass & 1;
}

static void find_earliest_phases(divider *self, int pass) {
    self->last_phase = 0;
    for (int i = 0; i < self->program->length; i++) {
        const cairn_instruction *instruction = &self->program->instructions[i];
        int phase = 0;
        for (int k = 0; k < instruction->arity; k++) {
            int argument = instruction->arguments[k];
            /* A fold is known only once its stage has ended. */
            bool is_fold = self->program->instructions[argument].primitive == CAIRN_P_REDUCE;
            phase = (int)cairn_max(phase, self->phases[argument] + is_fold);
        }
        phase += phase % 2 != is_generated(self, i);
        self->phases[i] = is_in_pass(instruction, pass) ? phase : ABSENT;
        self->last_phase = (int)cairn_max(self->last_phase, self->phases[i]);
    }
}

/* Stores follow every load. Other per-point work waits for its first user, which saves registers.
 */
static void put_off(divider *self) {
    int needed[CAIRN_MAX_INSTRUCTIONS];
    for (int i = 0; i < CAIRN_MAX_INSTRUCTIONS; i++)
        needed[i] = self->last_phase;
    for (int i = self->program->length - 1; i >= 0; i--) {
        const cairn_instruction *instruction = &self->program->instructions[i];
        int *phase = &self->phases[i];
        if (*phase == ABSENT)
            continue;
        bool generated = is_generated(self, i);
        if (instruction->primitive == CAIRN_P_STORE ||
            (generated && instruction->level == CAIRN_PER_POINT &&
             instruction->primitive != CAIRN_P_CHECK))
            *phase = needed[i] - (needed[i] % 2 != generated);
        for (int k = 0; k < instruction->arity; k++)
            needed[instruction->arguments[k]] =
                (int)cairn_min(needed[instruction->arguments[k]], *phase);
    }
}

/* Registers are counted from 1 until the script is done, so that 0 can mean none. */
static void give_register(divider *self, int position) {
    cairn_instruction *instruction = &self->program->instructions[position];
    if (instruction->level == CAIRN_PER_POINT && instruction->reg == 0 &&
        instruction->primitive != CAIRN_P_STORE)
        instruction->reg = (uint8_t)++self->program->registers[CAIRN_PER_POINT];
}

static void find_duties(divider *self, int phase, cairn_duty *duties) {
    const cairn_program *program = self->program;
    bool used_here[CAIRN_MAX_INSTRUCTIONS] = {false};
    bool used_later[CAIRN_MAX_INSTRUCTIONS] = {false};
    for (int i = program->length - 1; i >= 0; i--) {
        const cairn_instruction *instruction = &program->instructions[i];
        duties[i] = used_here[i] ? CAIRN_DUTY_READ : CAIRN_DUTY_NONE;
        if (self->phases[i] == phase || (used_here[i] && is_free(self, i)))
            duties[i] = CAIRN_DUTY_COMPUTE;
        if (self->phases[i] == phase && used_later[i] && instruction->level == CAIRN_PER_POINT) {
            duties[i] = CAIRN_DUTY_KEEP;
            give_register(self, i);
        }
        for (int k = 0; k < instruction->arity; k++) {
            int argument = instruction->arguments[k];
            used_here[argument] |= duties[i] >= CAIRN_DUTY_COMPUTE;
            used_later[argument] |=
                self->phases[i] > phase && !(is_generated(self, i) && is_free(self, argument));
        }
    }
}

static cairn_status make_room(divider *self) {
    if (self->length + 1 + CAIRN_MAX_PORTS <= self->capacity)
        return CAIRN_OK;
    int capacity = 2 * self->capacity + 1 + CAIRN_MAX_PORTS;
    cairn_schedule *script =
        realloc(self->script, sizeof *script + (size_t)capacity * sizeof(cairn_action));
    if (!script)
        return CAIRN_NO_HEAP("a kernel's script");
    self->script = script;
    self->capacity = capacity;
    return CAIRN_OK;
}

static cairn_status add_phase(divider *self, int phase) {
    CAIRN_TRY(make_room(self));
    cairn_action *actions = self->script->actions;
    bool any = false;
    for (int i = 0; i < self->program->length; i++) {
        any |= self->phases[i] == phase;
        if (self->phases[i] == phase && phase % 2 == 0) {
            actions[self->length++] = (cairn_action){CAIRN_INTERPRET, (int16_t)i, 0, NULL};
            give_register(self, i);
        }
    }
    if (!any || phase % 2 == 0)
        return CAIRN_OK;
    cairn_stage stage = {.program = self->program, .tiling = self->tiling};
    find_duties(self, phase, stage.duties);
    CAIRN_TRY(cairn_emit_stage(&stage, &actions[self->length]));
    self->length += 1 + actions[self->length].port_count;
    return CAIRN_OK;
}

static cairn_status divide(divider *self, bool whole_rows) {
    cairn_program *program = self->program;
    program->registers[CAIRN_PER_POINT] = 0;
    for (int i = 0; i < program->length; i++) {
        cairn_instruction *instruction = &program->instructions[i];
        instruction->in_place = instruction->invariant = false;
        instruction->reg = instruction->level == CAIRN_PER_POINT ? 0 : instruction->reg;
    }
    self->length = 0;
    CAIRN_TRY(make_room(self));
    self->script->whole_rows = whole_rows;
    for (int pass = 0; pass < CAIRN_LENGTH(self->script->starts); pass++) {
        self->script->starts[pass] = self->length;
        if (pass >= (whole_rows ? 1 : program->pass_count))
            continue;
        find_earliest_phases(self, whole_rows ? EVERY_PASS : pass);
        put_off(self);
        for (int phase = 0; phase <= self->last_phase; phase++)
            CAIRN_TRY(add_phase(self, phase));
    }
    program->point_bytes = 4;
    for (int i = 0; i < program->length; i++) {
        cairn_instruction *instruction = &program->instructions[i];
        if (instruction->level == CAIRN_PER_POINT && instruction->reg > 0) {
            instruction->reg--;
            program->point_bytes =
                (int)cairn_max(program->point_bytes, cairn_type_bytes(instruction->type));
        }
    }
    return CAIRN_OK;
}

static bool reads_rows_again(const cairn_program *program) {
    for (int i = 0; i < program->length; i++)
        if (program->instructions[i].passes > 1)
            return true;
    return false;
}

/* Keeping values from pass to pass is best, where the rows then still fit a tile. */
static cairn_status divide_and_tile(divider *self, const cairn_op *op, cairn_tiling *tiling) {
    cairn_op scripted = *op;
    scripted.kernel.program = self->program;
    for (int whole_rows = reads_rows_again(self->program); whole_rows >= 0; whole_rows--) {
        CAIRN_TRY(divide(self, whole_rows));
        tiling->script = self->script;
        cairn_tiling_cut(&scripted, tiling);
        if (cairn_rows_fit_tile(tiling))
            break;
    }
    return CAIRN_OK;
}

cairn_status cairn_write_schedule(const cairn_op *op, bool is_epilogue, cairn_tiling **out) {
    const cairn_program *program = op->kernel.program;
    size_t tiling_size = cairn_tiling_size(op);
    size_t program_size = sizeof *program + (size_t)program->length * sizeof(cairn_instruction);
    char *block = malloc(tiling_size + program_size);
    if (!block)
        return CAIRN_NO_HEAP("a kernel's script");
    cairn_tiling_arrange(op, is_epilogue, (cairn_tiling *)block);
    divider self = {.program = memcpy(block + tiling_size, program, program_size),
                    .tiling = (cairn_tiling *)block};
    cairn_status status = divide_and_tile(&self, op, (cairn_tiling *)block);
    size_t script_size = sizeof(cairn_schedule) + (size_t)self.length * sizeof(cairn_action);
    char *whole =
        status == CAIRN_OK ? realloc(block, tiling_size + program_size + script_size) : NULL;
    if (whole) {
        cairn_schedule *script =
            memcpy(whole + tiling_size + program_size, self.script, script_size);
        script->program = (cairn_program *)(whole + tiling_size);
        script->source = program;
        *out = (cairn_tiling *)whole;
        (*out)->script = script;
    } else {
        free(block);
    }
    free(self.script);
    return whole ? CAIRN_OK : CAIRN_NO_HEAP("a kernel's script");
}
