/* The emitter writes the C source of one generated loop. No text from a caller, such as an op's
 * name, ever goes into that source. */
#ifndef CAIRN_CPU_CODEGEN_EMIT_H
#define CAIRN_CPU_CODEGEN_EMIT_H

#include "cpu/interpreter/schedule.h"

/* What a loop does with each of the program's instructions. */
typedef enum cairn_role {
    CAIRN_ROLE_NONE,
    CAIRN_ROLE_READ, /* takes the value from its register */
    CAIRN_ROLE_COMPUTE,
    CAIRN_ROLE_KEEP /* computes the value, and leaves it in its register */
} cairn_role;

typedef struct cairn_loop {
    const cairn_program *program;
    const cairn_blocking *blocking; /* with its axes arranged */
    cairn_role roles[CAIRN_MAX_INSTRUCTIONS];
} cairn_loop;

/* The definitions that come before every loop's source. */
extern const char cairn_prelude[];

/* Fills in the action that runs the loop, and after it one for each of the loop's arguments. */
cairn_status cairn_emit_loop(const cairn_loop *loop, cairn_action *actions);

#endif
