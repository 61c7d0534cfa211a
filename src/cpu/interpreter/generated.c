#include "cpu/interpreter/generated.h"

#include "cpu/interpreter/schedule.h"

/* Consecutive rows of a block, from `row` on, that are a constant stride apart in every operand. */
typedef struct band {
    int64_t row, height;
    int64_t places[CAIRN_MAX_RANK + 1]; /* its first row's index along each axis that lies down */
} band;

static void find_band(const cairn_machine *machine, band *part) {
    const cairn_blocking *blocking = machine->blocking;
    const cairn_kernel_block *block = &machine->blocks[CAIRN_PER_POINT];
    const cairn_axis *down = &blocking->axes[blocking->across_axes];
    int64_t position = block->top + part->row;
    for (int axis = 0; axis < blocking->down_axes - 1; axis++) {
        part->places[axis] = position % down[axis].size;
        position /= down[axis].size;
    }
    part->places[blocking->down_axes - 1] = position;
    part->height = cairn_min(down->size - part->places[0], block->height - part->row);
}

static cairn_loop_argument operand_argument(const cairn_machine *machine,
                                            const cairn_instruction *instruction, const band *part,
                                            int64_t *index) {
    const cairn_blocking *blocking = machine->blocking;
    const cairn_axis *down = &blocking->axes[blocking->across_axes];
    int operand = instruction->number;
    cairn_loop_argument arg = {(char *)index, down->strides[operand],
                               blocking->axes[0].strides[operand]};
    int64_t run = 0;
    int64_t offset = cairn_locate(blocking->axes, blocking->across_axes, operand,
                                  machine->blocks[CAIRN_PER_POINT].left, &run);
    for (int axis = 0; axis < blocking->down_axes; axis++)
        offset += part->places[axis] * down[axis].strides[operand];
    if (instruction->primitive == CAIRN_P_INDEX)
        *index = cairn_op_tensor(machine->op, operand)->offset + offset;
    else
        arg.at = machine->data[operand] + offset * cairn_dtype_bytes(instruction->detail);
    return arg;
}

static cairn_loop_argument register_argument(cairn_machine *machine, const cairn_action *action,
                                             int64_t row) {
    const cairn_program *program = machine->op->kernel.program;
    const cairn_instruction *instruction = &program->instructions[action->position];
    bool is_chunk_result =
        action->kind == CAIRN_ARG_RESULT && !machine->blocking->schedule->whole_rows;
    char *values =
        cairn_register(machine, instruction->level,
                       is_chunk_result ? program->registers[CAIRN_PER_ROW] + instruction->number
                                       : instruction->reg);
    if (!is_chunk_result)
        machine->values[action->position] = values;
    int64_t down = instruction->level == CAIRN_PER_POINT
                       ? machine->blocks[CAIRN_PER_POINT].width
                       : instruction->level == CAIRN_PER_ROW &&
                             machine->blocking->traversal == CAIRN_REDUCE_ACROSS;
    return (cairn_loop_argument){values + row * down * cairn_type_bytes(instruction->type), down,
                                 0};
}

/* Starts or ends the lanes of each of the loop's reductions, where they lie down. */
static void visit_lanes_down(cairn_machine *machine, const cairn_action *loop, bool ends) {
    for (const cairn_action *arg = loop + 1; arg <= loop + loop->arg_count; arg++) {
        const cairn_instruction *reduce = &machine->op->kernel.program->instructions[arg->position];
        if (arg->kind == CAIRN_ARG_RESULT && ends)
            cairn_end_lanes_down(machine, reduce,
                                 (cairn_word *)register_argument(machine, arg, 0).at);
        else if (arg->kind == CAIRN_ARG_RESULT)
            cairn_start_lanes_down(machine, reduce);
    }
}

static void run_loop(cairn_machine *machine, const cairn_action *loop,
                     cairn_word (*lanes)[CAIRN_REDUCTION_LANES], bool first, bool last) {
    const cairn_instruction *instructions = machine->op->kernel.program->instructions;
    const cairn_kernel_block *block = &machine->blocks[CAIRN_PER_POINT];
    cairn_loop_code code =
        (cairn_loop_code)atomic_load_explicit(&loop->routine->code, memory_order_relaxed);
    cairn_loop_argument args[CAIRN_MAX_LOOP_ARGUMENTS];
    int64_t indices[CAIRN_MAX_KERNEL_OPERANDS];
    bool has_lanes_down = machine->blocking->lanes_down;
    if (has_lanes_down && first)
        visit_lanes_down(machine, loop, false);
    band part;
    for (part.row = 0; part.row < block->height; part.row += part.height) {
        find_band(machine, &part);
        for (int i = 0; i < loop->arg_count; i++) {
            const cairn_action *arg = &loop[1 + i];
            const cairn_instruction *instruction = &instructions[arg->position];
            if (arg->kind == CAIRN_ARG_OPERAND)
                args[i] =
                    operand_argument(machine, instruction, &part, &indices[instruction->number]);
            else if (arg->kind == CAIRN_ARG_LANES && has_lanes_down)
                args[i] = (cairn_loop_argument){(char *)cairn_lanes_down(machine, instruction),
                                                block->top + part.row, 0};
            else if (arg->kind == CAIRN_ARG_LANES)
                args[i].at = (char *)lanes[instruction->number];
            else
                args[i] = register_argument(machine, arg, part.row);
        }
        bool starts =
            first && (part.row == 0 || machine->blocking->traversal == CAIRN_REDUCE_ACROSS);
        int failed = code(args, part.height, block->width, starts, last);
        if (failed)
            machine->failure = instructions[failed - 1].failure;
    }
    if (has_lanes_down && last)
        visit_lanes_down(machine, loop, true);
}

void cairn_run_schedule(cairn_machine *machine, int sweep,
                        cairn_word (*lanes)[CAIRN_REDUCTION_LANES], bool first, bool last) {
    const cairn_schedule *schedule = machine->blocking->schedule;
    for (int i = schedule->starts[sweep]; i < schedule->starts[sweep + 1];
         i += 1 + schedule->actions[i].arg_count) {
        if (schedule->actions[i].kind == CAIRN_INTERPRET)
            cairn_machine_step(machine, schedule->actions[i].position);
        else
            run_loop(machine, &schedule->actions[i], lanes, first, last);
    }
}
