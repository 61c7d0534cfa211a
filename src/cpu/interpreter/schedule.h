/* A schedule lists the actions that run a kernel's program with generated code.
 *
 * Each run of per-point instructions becomes one generated loop over a block, with its values in
 * the CPU's registers and its reductions inside it. The interpreter still does the blocking and the
 * threading, and the work that gains nothing from generated code: per-op and per-row values, Philox
 * and the maths library. Sizes, addresses and scalars reach a loop as arguments, so kernels of many
 * shapes share its code. */
#ifndef CAIRN_CPU_INTERPRETER_SCHEDULE_H
#define CAIRN_CPU_INTERPRETER_SCHEDULE_H

#include "cpu/interpreter/blocking.h"
#include "cpu/jit/jit.h"

/* A rectangle of values that a loop reads or writes. The strides count elements. For an INDEX
 * instruction, `at` points to the first index. For lanes that lie down, `down` is the first row's
 * position, which gives its lane. */
typedef struct cairn_loop_argument {
    char *at;
    int64_t down, across;
} cairn_loop_argument;

/* `first` and `last` say whether the rectangle starts and ends its rows' chunk. Returns 0, or one
 * more than the position of a check that failed. */
typedef int (*cairn_loop_code)(const cairn_loop_argument *args, int64_t rows, int64_t columns,
                               int first, int last);

typedef enum cairn_action_kind {
    CAIRN_INTERPRET, /* the instruction at `position` */
    CAIRN_RUN_LOOP,  /* the actions after it are its arguments, each for its own `position` */
    CAIRN_ARG_OPERAND,
    CAIRN_ARG_REGISTER,
    CAIRN_ARG_RESULT,
    CAIRN_ARG_LANES
} cairn_action_kind;

typedef struct cairn_action {
    cairn_action_kind kind;
    int16_t position, arg_count;
    cairn_routine *routine;
} cairn_action;

enum {
    CAIRN_MAX_LOOP_ARGUMENTS =
        CAIRN_MAX_INSTRUCTIONS + CAIRN_MAX_REDUCTIONS + CAIRN_MAX_KERNEL_OPERANDS
};

typedef struct cairn_schedule {
    cairn_program *program; /* the op's, with registers only for values that leave their loop */
    const cairn_program *source;          /* the op's own, for the interpreter */
    bool whole_rows;                      /* one sweep does everything, as the rows fit a block */
    int starts[CAIRN_MAX_REDUCTIONS + 2]; /* each sweep's first action, and the end */
    cairn_action actions[];
} cairn_schedule;

static inline int cairn_schedule_length(const cairn_schedule *schedule) {
    return schedule->starts[CAIRN_LENGTH(schedule->starts) - 1];
}

#endif
