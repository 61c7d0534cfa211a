/* Dividing a kernel's program between generated code and the interpreter. */
#ifndef CAIRN_CPU_CODEGEN_SCHEDULER_H
#define CAIRN_CPU_CODEGEN_SCHEDULER_H

#include "cpu/interpreter/schedule.h"

/* Makes the kernel's launch, in one allocation from malloc: a blocking, with a schedule whose
 * routines are not compiled yet. To run it, set the op's program to the schedule's. */
cairn_status cairn_write_schedule(const cairn_op *op, bool is_epilogue, cairn_blocking **out);

#endif
