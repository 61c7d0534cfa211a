/* Dividing a kernel's program between generated code and the interpreter. */
#ifndef CAIRN_CPU_CODEGEN_SCHEDULER_H
#define CAIRN_CPU_CODEGEN_SCHEDULER_H

#include "cpu/interpreter/schedule.h"

/* Makes a launch for the kernel, in one block from malloc: a tiling, with a script whose routines
 * are yet to be built. It suits the op once that has the script's program. */
cairn_status cairn_write_schedule(const cairn_op *op, bool is_epilogue, cairn_tiling **out);

#endif
