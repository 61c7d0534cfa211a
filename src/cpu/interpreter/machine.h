/* Running a program's instructions on one tile. */
#ifndef CAIRN_CPU_INTERPRETER_MACHINE_H
#define CAIRN_CPU_INTERPRETER_MACHINE_H

#include "cpu/interpreter/tiling.h"

typedef struct cairn_tile {
    int64_t top, height, left, width;
} cairn_tile;

/* One thread's state. A per-point register holds a tile in row-major order, with no gaps. */
typedef struct cairn_machine {
    const cairn_op *op;
    const cairn_tiling *tiling;
    cairn_tile tiles[3]; /* for each level */
    const cairn_failure *failure;
    char *banks[3];
    int64_t pitches[3];
    char *data[CAIRN_MAX_KERNEL_OPERANDS];
    void *values[CAIRN_MAX_INSTRUCTIONS]; /* where each value is now: a register, or memory */
} cairn_machine;

/* Lays out the registers, which hold CAIRN_REGISTER_BYTES, and works out all that is the same in
 * every tile. */
void cairn_machine_start(cairn_machine *machine, const cairn_op *op, const cairn_tiling *tiling,
                         char *registers);

static inline void *cairn_register(const cairn_machine *machine, cairn_level level, int reg) {
    return machine->banks[level] + reg * machine->pitches[level];
}

/* Runs any instruction but REDUCE on the current tile of its level. */
void cairn_machine_step(cairn_machine *machine, int position);

/* Interprets a program with no reduction on the current tile. */
void cairn_machine_run_points(cairn_machine *machine);

/* Runs one pass of the tiling's script on the current tiles. `first` and `last` say whether they
 * start and end their rows' chunk, and `lanes` carries a row's folds from tile to tile. */
void cairn_machine_follow_script(cairn_machine *machine, int pass,
                                 cairn_word (*lanes)[CAIRN_REDUCTION_LANES], bool first, bool last);

#endif
