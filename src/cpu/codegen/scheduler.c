/* Divides a program into generated loops. Each instruction of a sweep is put in a phase: the
 * interpreter runs the even phases, and each odd phase becomes one loop. */
#include "cpu/codegen/scheduler.h"

#include <string.h>

#include "cpu/codegen/emit.h"

enum { ABSENT = -1, EVERY_SWEEP = -1 };

typedef struct scheduler {
    cairn_program *program;
    const cairn_blocking *blocking;
    int phases[CAIRN_MAX_INSTRUCTIONS];
    int last_phase;
    cairn_schedule *schedule;
    int length, capacity; /* of its actions */
} scheduler;

static bool is_from_library(const cairn_program *program, const cairn_instruction *instruction) {
    static const bool listed[CAIRN_ARITHMETIC_COUNT][CAIRN_TYPE_COUNT] = {
#define LIBRARY(name, type, arity, function) [CAIRN_P_##name][CAIRN_##type] = true,
#include "ir/primitives.def"
    };
    return instruction->primitive < CAIRN_ARITHMETIC_COUNT &&
           listed[instruction->primitive][program->instructions[instruction->arguments[0]].type];
}

/* The interpreter transposes floats a square at a time, where a loop would load each by itself.
 * An epilogue's blocks, and those of long rows, are too low for that. */
static bool is_loaded_in_squares(const scheduler *self, const cairn_instruction *instruction) {
    const cairn_blocking *blocking = self->blocking;
    return instruction->primitive == CAIRN_P_LOAD && instruction->type == CAIRN_F32 &&
           blocking->traversal != CAIRN_REDUCE_ACROSS && !blocking->is_epilogue &&
           blocking->axes[0].size >= CAIRN_REDUCTION_LANES &&
           cairn_operand_is_transposed(blocking, instruction->number);
}

/* A generated loop has one stride across. If several axes lie across, the interpreter does the
 * loads and stores. */
static bool is_generated(const scheduler *self, int position) {
    const cairn_instruction *instruction = &self->program->instructions[position];
    if (instruction->level != CAIRN_PER_POINT)
        return instruction->primitive == CAIRN_P_REDUCE;
    if (cairn_names_operand(instruction))
        return cairn_has_one_stride_across(self->blocking) &&
               instruction->primitive != CAIRN_P_RANDOM && !is_loaded_in_squares(self, instruction);
    return !is_from_library(self->program, instruction);
}

/* Recomputing these costs no more than keeping them, so each loop that needs one recomputes it. */
static bool is_free(const scheduler *self, int position) {
    int primitive = self->program->instructions[position].primitive;
    return is_generated(self, position) &&
           (primitive == CAIRN_P_LOAD || primitive == CAIRN_P_INDEX || primitive == CAIRN_P_EXPAND);
}

static bool is_in_sweep(const cairn_instruction *instruction, int sweep) {
    return sweep == EVERY_SWEEP ? instruction->level != CAIRN_PER_OP
                                : instruction->sweeps >> sweep & 1;
}

static void find_earliest_phases(scheduler *self, int sweep) {
    self->last_phase = 0;
    for (int i = 0; i < self->program->length; i++) {
        const cairn_instruction *instruction = &self->program->instructions[i];
        int phase = 0;
        for (int k = 0; k < instruction->arity; k++) {
            int argument = instruction->arguments[k];
            /* A reduction's result is known only once its loop has ended. */
            bool is_reduction = self->program->instructions[argument].primitive == CAIRN_P_REDUCE;
            phase = (int)cairn_max(phase, self->phases[argument] + is_reduction);
        }
        phase += phase % 2 != is_generated(self, i);
        self->phases[i] = is_in_sweep(instruction, sweep) ? phase : ABSENT;
        self->last_phase = (int)cairn_max(self->last_phase, self->phases[i]);
    }
}

/* Moves stores after every load, and other per-point work to the phase of its first user, which
 * saves registers. */
static void delay_instructions(scheduler *self) {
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

/* Registers are counted from 1 until the schedule is done, so that 0 can mean none. */
static void give_register(scheduler *self, int position) {
    cairn_instruction *instruction = &self->program->instructions[position];
    if (instruction->level == CAIRN_PER_POINT && instruction->reg == 0 &&
        instruction->primitive != CAIRN_P_STORE)
        instruction->reg = (uint8_t)++self->program->registers[CAIRN_PER_POINT];
}

static void find_roles(scheduler *self, int phase, cairn_role *roles) {
    const cairn_program *program = self->program;
    bool used_here[CAIRN_MAX_INSTRUCTIONS] = {false};
    bool used_later[CAIRN_MAX_INSTRUCTIONS] = {false};
    for (int i = program->length - 1; i >= 0; i--) {
        const cairn_instruction *instruction = &program->instructions[i];
        roles[i] = used_here[i] ? CAIRN_ROLE_READ : CAIRN_ROLE_NONE;
        if (self->phases[i] == phase || (used_here[i] && is_free(self, i)))
            roles[i] = CAIRN_ROLE_COMPUTE;
        if (self->phases[i] == phase && used_later[i] && instruction->level == CAIRN_PER_POINT) {
            roles[i] = CAIRN_ROLE_KEEP;
            give_register(self, i);
        }
        for (int k = 0; k < instruction->arity; k++) {
            int argument = instruction->arguments[k];
            used_here[argument] |= roles[i] >= CAIRN_ROLE_COMPUTE;
            used_later[argument] |=
                self->phases[i] > phase && !(is_generated(self, i) && is_free(self, argument));
        }
    }
}

static cairn_status reserve_actions(scheduler *self) {
    if (self->length + 1 + CAIRN_MAX_LOOP_ARGUMENTS <= self->capacity)
        return CAIRN_OK;
    int capacity = 2 * self->capacity + 1 + CAIRN_MAX_LOOP_ARGUMENTS;
    cairn_schedule *schedule =
        realloc(self->schedule, sizeof *schedule + (size_t)capacity * sizeof(cairn_action));
    if (!schedule)
        return CAIRN_NO_HEAP("a kernel's schedule");
    self->schedule = schedule;
    self->capacity = capacity;
    return CAIRN_OK;
}

static cairn_status add_phase(scheduler *self, int phase) {
    CAIRN_TRY(reserve_actions(self));
    cairn_action *actions = self->schedule->actions;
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
    cairn_loop loop = {.program = self->program, .blocking = self->blocking};
    find_roles(self, phase, loop.roles);
    CAIRN_TRY(cairn_emit_loop(&loop, &actions[self->length]));
    self->length += 1 + actions[self->length].arg_count;
    return CAIRN_OK;
}

static cairn_status divide(scheduler *self, bool whole_rows) {
    cairn_program *program = self->program;
    program->registers[CAIRN_PER_POINT] = 0;
    for (int i = 0; i < program->length; i++) {
        cairn_instruction *instruction = &program->instructions[i];
        instruction->in_place = instruction->invariant = false;
        instruction->reg = instruction->level == CAIRN_PER_POINT ? 0 : instruction->reg;
    }
    self->length = 0;
    CAIRN_TRY(reserve_actions(self));
    self->schedule->whole_rows = whole_rows;
    for (int sweep = 0; sweep < CAIRN_LENGTH(self->schedule->starts); sweep++) {
        self->schedule->starts[sweep] = self->length;
        if (sweep >= (whole_rows ? 1 : program->sweep_count))
            continue;
        find_earliest_phases(self, whole_rows ? EVERY_SWEEP : sweep);
        delay_instructions(self);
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
        if (program->instructions[i].sweeps > 1)
            return true;
    return false;
}

/* Prefers one sweep that keeps a whole row's values in registers, if the rows then fit a block. */
static cairn_status divide_and_block(scheduler *self, const cairn_op *op,
                                     cairn_blocking *blocking) {
    cairn_op scheduled = *op;
    scheduled.kernel.program = self->program;
    for (int whole_rows = reads_rows_again(self->program); whole_rows >= 0; whole_rows--) {
        CAIRN_TRY(divide(self, whole_rows));
        blocking->schedule = self->schedule;
        cairn_blocking_cut(&scheduled, blocking);
        if (cairn_rows_fit_block(blocking))
            break;
    }
    return CAIRN_OK;
}

cairn_status cairn_write_schedule(const cairn_op *op, bool is_epilogue, cairn_blocking **out) {
    const cairn_program *program = op->kernel.program;
    size_t blocking_size = cairn_blocking_size(op);
    size_t program_size = sizeof *program + (size_t)program->length * sizeof(cairn_instruction);
    char *memory = malloc(blocking_size + program_size);
    if (!memory)
        return CAIRN_NO_HEAP("a kernel's schedule");
    cairn_blocking_arrange(op, is_epilogue, (cairn_blocking *)memory);
    scheduler self = {.program = memcpy(memory + blocking_size, program, program_size),
                      .blocking = (cairn_blocking *)memory};
    cairn_status status = divide_and_block(&self, op, (cairn_blocking *)memory);
    size_t schedule_size = sizeof(cairn_schedule) + (size_t)self.length * sizeof(cairn_action);
    char *whole =
        status == CAIRN_OK ? realloc(memory, blocking_size + program_size + schedule_size) : NULL;
    if (whole) {
        cairn_schedule *schedule =
            memcpy(whole + blocking_size + program_size, self.schedule, schedule_size);
        schedule->program = (cairn_program *)(whole + blocking_size);
        schedule->source = program;
        *out = (cairn_blocking *)whole;
        (*out)->schedule = schedule;
    } else {
        free(memory);
    }
    free(self.schedule);
    return whole ? CAIRN_OK : CAIRN_NO_HEAP("a kernel's schedule");
}
