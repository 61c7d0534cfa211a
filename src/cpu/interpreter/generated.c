/* Running one pass of a script on one tile. */
#include "cpu/interpreter/machine.h"
#include "cpu/interpreter/schedule.h"

/* The rows of a tile that lie along one axis, from `row` on. */
typedef struct band {
    int64_t row, height;
    int64_t places[CAIRN_MAX_RANK + 1]; /* of its first row, along each of the axes down */
} band;

static void find_band(const cairn_machine *machine, band *part) {
    const cairn_tiling *tiling = machine->tiling;
    const cairn_tile *tile = &machine->tiles[CAIRN_PER_POINT];
    const cairn_axis *down = &tiling->axes[tiling->across_axes];
    int64_t position = tile->top + part->row;
    for (int axis = 0; axis < tiling->down_axes - 1; axis++) {
        part->places[axis] = position % down[axis].size;
        position /= down[axis].size;
    }
    part->places[tiling->down_axes - 1] = position;
    part->height = cairn_min(down->size - part->places[0], tile->height - part->row);
}

static cairn_port operand_port(const cairn_machine *machine, const cairn_instruction *instruction,
                               const band *part, int64_t *index) {
    const cairn_tiling *tiling = machine->tiling;
    const cairn_axis *down = &tiling->axes[1];
    int slot = instruction->slot;
    cairn_port port = {(char *)index, down->strides[slot], tiling->axes[0].strides[slot]};
    int64_t offset = machine->tiles[CAIRN_PER_POINT].left * port.across;
    for (int axis = 0; axis < tiling->down_axes; axis++)
        offset += part->places[axis] * down[axis].strides[slot];
    if (instruction->primitive == CAIRN_P_INDEX)
        *index = cairn_op_tensor(machine->op, slot)->offset + offset;
    else
        port.at = machine->data[slot] + offset * cairn_dtype_bytes(instruction->detail);
    return port;
}

static cairn_port register_port(cairn_machine *machine, const cairn_action *action, int64_t row) {
    const cairn_program *program = machine->op->kernel.program;
    const cairn_instruction *instruction = &program->instructions[action->position];
    bool is_chunk_result =
        action->kind == CAIRN_PORT_RESULT && !machine->tiling->script->whole_rows;
    char *values = cairn_register(
        machine, instruction->level,
        is_chunk_result ? program->registers[CAIRN_PER_ROW] + instruction->slot : instruction->reg);
    if (!is_chunk_result)
        machine->values[action->position] = values;
    int64_t down =
        instruction->level == CAIRN_PER_POINT
            ? machine->tiles[CAIRN_PER_POINT].width
            : instruction->level == CAIRN_PER_ROW && machine->tiling->sweep == CAIRN_REDUCE_ACROSS;
    return (cairn_port){values + row * down * cairn_type_bytes(instruction->type), down, 0};
}

static void run_stage(cairn_machine *machine, const cairn_action *stage,
                      cairn_word (*lanes)[CAIRN_REDUCTION_LANES], bool first, bool last) {
    const cairn_instruction *instructions = machine->op->kernel.program->instructions;
    const cairn_tile *tile = &machine->tiles[CAIRN_PER_POINT];
    cairn_stage_code code =
        (cairn_stage_code)atomic_load_explicit(&stage->routine->code, memory_order_relaxed);
    cairn_port ports[CAIRN_MAX_PORTS];
    int64_t indices[CAIRN_MAX_KERNEL_OPERANDS];
    band part;
    for (part.row = 0; part.row < tile->height; part.row += part.height) {
        find_band(machine, &part);
        for (int i = 0; i < stage->port_count; i++) {
            const cairn_action *port = &stage[1 + i];
            const cairn_instruction *instruction = &instructions[port->position];
            if (port->kind == CAIRN_PORT_OPERAND)
                ports[i] = operand_port(machine, instruction, &part, &indices[instruction->slot]);
            else if (port->kind == CAIRN_PORT_LANES)
                ports[i].at = (char *)lanes[instruction->slot];
            else
                ports[i] = register_port(machine, port, part.row);
        }
        bool starts = first && (part.row == 0 || machine->tiling->sweep == CAIRN_REDUCE_ACROSS);
        int failed = code(ports, part.height, tile->width, starts, last);
        if (failed)
            machine->failure = instructions[failed - 1].failure;
    }
}

void cairn_machine_follow_script(cairn_machine *machine, int pass,
                                 cairn_word (*lanes)[CAIRN_REDUCTION_LANES], bool first,
                                 bool last) {
    const cairn_schedule *script = machine->tiling->script;
    for (int i = script->starts[pass]; i < script->starts[pass + 1];
         i += 1 + script->actions[i].port_count) {
        if (script->actions[i].kind == CAIRN_INTERPRET)
            cairn_machine_step(machine, script->actions[i].position);
        else
            run_stage(machine, &script->actions[i], lanes, first, last);
    }
}
