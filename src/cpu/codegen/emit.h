/* The emitter: C source for one stage. It writes only its own words and numbers, never a name. */
#ifndef CAIRN_CPU_CODEGEN_EMIT_H
#define CAIRN_CPU_CODEGEN_EMIT_H

#include "cpu/interpreter/schedule.h"

/* What a stage does about each of the program's instructions. */
typedef enum cairn_duty {
    CAIRN_DUTY_NONE,
    CAIRN_DUTY_READ, /* takes the value from its register */
    CAIRN_DUTY_COMPUTE,
    CAIRN_DUTY_KEEP /* computes the value, and leaves it in its register */
} cairn_duty;

typedef struct cairn_stage {
    const cairn_program *program;
    const cairn_tiling *tiling; /* with its axes arranged */
    cairn_duty duties[CAIRN_MAX_INSTRUCTIONS];
} cairn_stage;

/* The text that all stages' source must follow. */
extern const char cairn_prelude[];

/* Fills in the action that runs the stage, and after it one for each port. */
cairn_status cairn_emit_stage(const cairn_stage *stage, cairn_action *actions);

#endif
