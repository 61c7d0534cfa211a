#include "cpu/interpreter/machine.h"

#include <string.h>

#include "cpu/simd/isa.h"

/* A rectangle within a block that has one row stride and one column stride in the operand. */
typedef struct patch {
    int64_t offset; /* in the operand */
    int64_t place;  /* in the register */
    cairn_grid grid;
} patch;

static patch find_patch(const cairn_blocking *blocking, const cairn_kernel_block *block,
                        int operand, int64_t row, int64_t column) {
    const cairn_axis *down = &blocking->axes[blocking->across_axes];
    int64_t height = 0;
    int64_t width = 0;
    int64_t offset =
        cairn_locate(down, blocking->down_axes, operand, block->top + row, &height) +
        cairn_locate(blocking->axes, blocking->across_axes, operand, block->left + column, &width);
    /* An empty row still has its one per-row value. */
    return (patch){offset,
                   row * block->width + column,
                   {cairn_clamp(height, 1, block->height - row),
                    cairn_clamp(width, 1, block->width - column), down->strides[operand],
                    blocking->axes[0].strides[operand], block->width}};
}

/* Merges the rows into one run if memory and the register both allow it, which is cheaper. */
static void flatten(cairn_grid *grid) {
    if (grid->pitch != grid->columns)
        return;
    if (grid->columns == 1)
        grid->column_stride = grid->row_stride;
    if (grid->rows == 1 || grid->row_stride == grid->columns * grid->column_stride) {
        grid->columns *= grid->rows;
        grid->rows = 1;
    }
}

/* The block's address in the operand, if it lies there exactly as it would in a register. */
static void *address_in_place(const cairn_machine *machine, const cairn_instruction *transfer) {
    const cairn_kernel_block *block = &machine->blocks[CAIRN_PER_POINT];
    if (transfer->detail != cairn_type_dtype(transfer->type))
        return NULL;
    if (machine->blocking->across_axes == 0)
        return machine->data[transfer->number];
    patch whole = find_patch(machine->blocking, block, transfer->number, 0, 0);
    flatten(&whole.grid);
    if (whole.grid.columns != block->height * block->width || whole.grid.column_stride != 1)
        return NULL;
    return machine->data[transfer->number] + whole.offset * cairn_type_bytes(transfer->type);
}

static void count_up(int64_t *out, int64_t start, const cairn_grid *grid) {
    for (int64_t row = 0; row < grid->rows; row++)
        for (int64_t column = 0; column < grid->columns; column++)
            out[row * grid->pitch + column] =
                start + row * grid->row_stride + column * grid->column_stride;
}

static void draw_bits(uint32_t *out, cairn_random_key key, int64_t start, const cairn_grid *grid) {
    int64_t run = grid->column_stride == 1 ? grid->columns : 1;
    for (int64_t row = 0; row < grid->rows; row++)
        for (int64_t column = 0; column < grid->columns; column += run)
            cairn_cpu_isa->random_bits(
                out + row * grid->pitch + column, key,
                (uint64_t)(start + row * grid->row_stride + column * grid->column_stride), run);
}

static void transfer_patch(const cairn_machine *machine, const cairn_instruction *instruction,
                           char *values, const patch *part) {
    const cairn_op *op = machine->op;
    void *at = values + part->place * cairn_type_bytes(instruction->type);
    int64_t index = cairn_op_tensor(op, instruction->number)->offset + part->offset;
    if (instruction->primitive == CAIRN_P_INDEX) {
        count_up(at, index, &part->grid);
    } else if (instruction->primitive == CAIRN_P_RANDOM) {
        cairn_random_key key = op->random;
        if (instruction->arity > 0)
            key = (cairn_random_key){*(const uint64_t *)machine->values[instruction->arguments[0]],
                                     0};
        key.offset += UINT64_C(4) * instruction->detail;
        draw_bits(at, key, index, &part->grid);
    } else {
        cairn_dtype dtype = instruction->detail;
        char *memory = machine->data[instruction->number] + part->offset * cairn_dtype_bytes(dtype);
        if (instruction->primitive == CAIRN_P_LOAD)
            cairn_cpu_isa->transfers->load[dtype](at, memory, &part->grid);
        else
            cairn_cpu_isa->transfers->store[dtype](memory, at, &part->grid);
    }
}

static void transfer(const cairn_machine *machine, const cairn_instruction *instruction,
                     char *values) {
    const cairn_kernel_block *block = &machine->blocks[instruction->level];
    if (machine->blocking->across_axes == 0) {
        transfer_patch(machine, instruction, values, &(patch){0, 0, cairn_run_of(block->width, 1)});
        return;
    }
    for (int64_t row = 0, height = 1; row < block->height; row += height) {
        for (int64_t column = 0, width = 1; column < block->width; column += width) {
            patch part = find_patch(machine->blocking, block, instruction->number, row, column);
            height = part.grid.rows;
            width = part.grid.columns;
            flatten(&part.grid);
            transfer_patch(machine, instruction, values, &part);
        }
    }
}

static void expand(const cairn_machine *machine, const cairn_instruction *instruction, void *out) {
    const cairn_instruction *source =
        &machine->op->kernel.program->instructions[instruction->arguments[0]];
    const cairn_kernel_block *block = &machine->blocks[instruction->level];
    bool across = machine->blocking->traversal == CAIRN_REDUCE_ACROSS;
    cairn_grid grid = {block->height, block->width, across, !across, block->width};
    if (source->level == CAIRN_PER_OP)
        grid = (cairn_grid){1, block->height * block->width, 0, 0, 0};
    if (grid.columns > 0)
        cairn_cpu_isa->transfers->load[cairn_type_dtype(instruction->type)](
            out, machine->values[instruction->arguments[0]], &grid);
}

static void set_scalar(void *out, cairn_type type, cairn_word word) {
    if (type == CAIRN_I32)
        *(int32_t *)out = (int32_t)word.integer;
    else if (type == CAIRN_I64)
        *(int64_t *)out = word.integer;
    else if (type == CAIRN_F32)
        *(float *)out = (float)word.real;
    else
        *(double *)out = word.real;
}

static void narrow(void *out, const void *values, cairn_dtype dtype, int64_t count) {
    enum { STRIP = 256 };
    uint16_t stored[STRIP];
    for (int64_t done = 0; done < count; done += STRIP) {
        cairn_grid grid = cairn_run_of(cairn_min(STRIP, count - done), 1);
        cairn_cpu_isa->transfers->store[dtype](stored, (const int32_t *)values + done, &grid);
        cairn_cpu_isa->transfers->load[dtype]((int32_t *)out + done, stored, &grid);
    }
}

static bool all_true(const int32_t *values, int64_t count) {
    int32_t failed = 0;
    for (int64_t i = 0; i < count; i++)
        failed |= !values[i];
    return !failed;
}

/* The last value computed before the stores is written straight to its output where it can be. */
static void *destination(const cairn_machine *machine, int position, void *own) {
    const cairn_program *program = machine->op->kernel.program;
    for (int i = position + 1;
         i < program->length && program->instructions[i].primitive == CAIRN_P_STORE; i++) {
        const cairn_instruction *store = &program->instructions[i];
        if (store->in_place && store->arguments[0] == position) {
            void *memory = address_in_place(machine, store);
            return memory ? memory : own;
        }
    }
    return own;
}

__attribute__((always_inline)) static inline void step(cairn_machine *machine, int position) {
    const cairn_instruction *instructions = machine->op->kernel.program->instructions;
    const cairn_instruction *instruction = &instructions[position];
    const uint8_t *arguments = instruction->arguments;
    const cairn_kernel_block *block = &machine->blocks[instruction->level];
    int64_t count = block->height * block->width;
    void **values = machine->values;
    void *out = cairn_register(machine, instruction->level, instruction->reg);
    void *memory = NULL;
    switch (instruction->primitive) {
    case CAIRN_P_CONSTANT:
        set_scalar(out, instruction->type, instruction->constant);
        break;
    case CAIRN_P_SCALAR:
        set_scalar(out, instruction->type, machine->op->kernel.scalars[instruction->number]);
        break;
    case CAIRN_P_LOAD:
        memory = instruction->in_place && count > 0 ? address_in_place(machine, instruction) : NULL;
        if (memory)
            out = memory;
        else
            transfer(machine, instruction, out);
        break;
    case CAIRN_P_INDEX:
    case CAIRN_P_RANDOM:
        transfer(machine, instruction, out);
        break;
    case CAIRN_P_STORE:
        if (!instruction->in_place ||
            values[arguments[0]] ==
                cairn_register(machine, CAIRN_PER_POINT, instructions[arguments[0]].reg))
            transfer(machine, instruction, values[arguments[0]]);
        break;
    case CAIRN_P_NARROW:
        narrow(out, values[arguments[0]], instruction->detail, count);
        break;
    case CAIRN_P_EXPAND:
        expand(machine, instruction, out);
        break;
    case CAIRN_P_CHECK:
        if (!all_true(values[arguments[0]], count))
            machine->failure = instruction->failure;
        break;
    default:
        if (instruction->level == CAIRN_PER_POINT && count > 0)
            out = destination(machine, position, out);
        cairn_cpu_isa->loops->of[instruction->primitive][instructions[arguments[0]].type](
            out, values[arguments[0]], values[arguments[1]], values[arguments[2]], count);
    }
    values[position] = out;
}

void cairn_machine_step(cairn_machine *machine, int position) {
    step(machine, position);
}

void cairn_machine_run_points(cairn_machine *machine) {
    const cairn_program *program = machine->op->kernel.program;
    for (int i = 0; i < program->length; i++)
        if (program->instructions[i].level == CAIRN_PER_POINT &&
            !program->instructions[i].invariant)
            step(machine, i);
}

cairn_word *cairn_lanes_down(const cairn_machine *machine, const cairn_instruction *reduce) {
    const cairn_program *program = machine->op->kernel.program;
    return cairn_register(machine, CAIRN_PER_ROW,
                          program->registers[CAIRN_PER_ROW] + program->reduction_count +
                              reduce->number * CAIRN_REDUCTION_LANES);
}

void cairn_start_lanes_down(const cairn_machine *machine, const cairn_instruction *reduce) {
    cairn_cpu_isa->reductions->down[reduce->detail][reduce->type](
        cairn_lanes_down(machine, reduce), true, NULL, 0,
        CAIRN_REDUCTION_LANES * machine->blocks[CAIRN_PER_POINT].width);
}

void cairn_end_lanes_down(const cairn_machine *machine, const cairn_instruction *reduce,
                          cairn_word *results) {
    cairn_word *lanes = cairn_lanes_down(machine, reduce);
    int64_t width = machine->blocks[CAIRN_PER_POINT].width;
    for (int64_t half = CAIRN_REDUCTION_LANES / 2; half > 0; half /= 2)
        cairn_cpu_isa->reductions->down[reduce->detail][reduce->type](
            lanes, false, lanes + half * width, 1, half * width);
    memcpy(results, lanes, (size_t)width * sizeof *results);
}

void cairn_machine_start(cairn_machine *machine, const cairn_op *op, const cairn_blocking *blocking,
                         char *registers) {
    const cairn_program *program = op->kernel.program;
    machine->op = op;
    machine->blocking = blocking;
    machine->failure = NULL;
    machine->values[0] = NULL; /* unused arguments refer to value 0 */
    machine->pitches[CAIRN_PER_POINT] = blocking->point_pitch;
    machine->pitches[CAIRN_PER_ROW] = blocking->row_pitch;
    machine->pitches[CAIRN_PER_OP] = sizeof(cairn_word);
    for (int level = CAIRN_PER_POINT; level >= CAIRN_PER_OP; level--) {
        int spare = level == CAIRN_PER_ROW ? cairn_spare_registers(program, blocking) : 0;
        machine->banks[level] = registers;
        registers += (program->registers[level] + spare) * machine->pitches[level];
    }
    for (int i = 0; i < op->operand_count; i++)
        machine->data[i] = cairn_view_data(cairn_op_tensor(op, i));
    machine->blocks[CAIRN_PER_OP] = (cairn_kernel_block){0, 1, 0, 1};
    machine->blocks[CAIRN_PER_POINT] =
        (cairn_kernel_block){0, blocking->block_down, 0, blocking->block_across};
    for (int i = 0; program->registers[CAIRN_PER_OP] > 0 && i < program->length; i++)
        if (program->instructions[i].level == CAIRN_PER_OP || program->instructions[i].invariant)
            cairn_machine_step(machine, i);
}
