/* A script runs a kernel's program through generated code.
 *
 * Each run of per-point instructions becomes a stage: one loop over a tile, with its values in the
 * CPU's registers and its folds inside it. Tiling and threads stay the interpreter's, as does the
 * work that gains nothing from a loop of its own: per-op and per-row values, Philox and the maths
 * library. Sizes, addresses and scalars reach a stage as arguments, so kernels of many shapes share
 * its code. */
#ifndef CAIRN_CPU_INTERPRETER_SCHEDULE_H
#define CAIRN_CPU_INTERPRETER_SCHEDULE_H

#include "cpu/interpreter/tiling.h"
#include "cpu/jit/jit.h"

/* A rectangle of values. The strides count elements. For an index, `at` points to the first. */
typedef struct cairn_port {
    char *at;
    int64_t down, across;
} cairn_port;

/* `first` and `last` say whether the rectangle starts and ends its rows' chunk. Returns 0, or one
 * more than the position of a check that failed. */
typedef int (*cairn_stage_code)(const cairn_port *ports, int64_t rows, int64_t columns, int first,
                                int last);

typedef enum cairn_action_kind {
    CAIRN_INTERPRET, /* the instruction at `position` */
    CAIRN_RUN_STAGE, /* its ports follow it, and each belongs to the instruction at `position` */
    CAIRN_PORT_OPERAND,
    CAIRN_PORT_REGISTER,
    CAIRN_PORT_RESULT,
    CAIRN_PORT_LANES
} cairn_action_kind;

typedef struct cairn_action {
    cairn_action_kind kind;
    int16_t position, port_count;
    cairn_routine *routine;
} cairn_action;

enum {
    CAIRN_MAX_PORTS = CAIRN_MAX_INSTRUCTIONS + CAIRN_MAX_REDUCTIONS + CAIRN_MAX_KERNEL_OPERANDS
};

typedef struct cairn_schedule {
    cairn_program *program; /* the op's, with registers only for values that leave their stage */
    const cairn_program *source;          /* the op's own, for the interpreter */
    bool whole_rows;                      /* one pass does everything for rows that fit a tile */
    int starts[CAIRN_MAX_REDUCTIONS + 2]; /* each pass's first action, and the end */
    cairn_action actions[];
} cairn_schedule;

static inline int cairn_schedule_length(const cairn_schedule *script) {
    return script->starts[CAIRN_LENGTH(script->starts) - 1];
}

#endif
