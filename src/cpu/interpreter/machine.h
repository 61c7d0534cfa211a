/* The interpreter's register machine, which runs a program's instructions on one block. */
#ifndef CAIRN_CPU_INTERPRETER_MACHINE_H
#define CAIRN_CPU_INTERPRETER_MACHINE_H

#include "cpu/interpreter/blocking.h"

typedef struct cairn_kernel_block {
    int64_t top, height, left, width;
} cairn_kernel_block;

/* One thread's state. A per-point register holds a block in row-major order, with no gaps. */
typedef struct cairn_machine {
    const cairn_op *op;
    const cairn_blocking *blocking;
    cairn_kernel_block blocks[3]; /* for each level */
    const cairn_failure *failure;
    char *banks[3];
    int64_t pitches[3];
    char *data[CAIRN_MAX_KERNEL_OPERANDS];
    void *values[CAIRN_MAX_INSTRUCTIONS]; /* where each value is now: a register, or memory */
} cairn_machine;

/* Lays out the registers, which hold CAIRN_REGISTER_BYTES, and computes the values that are the
 * same in every block. */
void cairn_machine_start(cairn_machine *machine, const cairn_op *op, const cairn_blocking *blocking,
                         char *registers);

static inline void *cairn_register(const cairn_machine *machine, cairn_level level, int reg) {
    return machine->banks[level] + reg * machine->pitches[level];
}

/* Runs any instruction but REDUCE on the current block of its level. */
void cairn_machine_step(cairn_machine *machine, int position);

/* Interprets a program with no reduction on the current block. */
void cairn_machine_run_points(cairn_machine *machine);

/* The accumulators of a reduction whose lanes lie down: a row of the block's width for each lane,
 * with no gaps. A chunk starts them, and its end combines them into a result for each column. */
cairn_word *cairn_lanes_down(const cairn_machine *machine, const cairn_instruction *reduce);
void cairn_start_lanes_down(const cairn_machine *machine, const cairn_instruction *reduce);
void cairn_end_lanes_down(const cairn_machine *machine, const cairn_instruction *reduce,
                          cairn_word *results);

#endif
