/* Ways to run a kernel other than through its executor. */
#ifndef CAIRN_CPU_INTERPRETER_INTERPRETER_H
#define CAIRN_CPU_INTERPRETER_INTERPRETER_H

#include "cpu/executor.h"

/* Runs a small pointwise op on contiguous operands as one block, with no launch to prepare. False
 * if there was no memory to run it in. */
bool cairn_cpu_run_short(const cairn_op *op, int64_t points);

/* Each runs part of a kernel on this thread, within a larger launch: one task of a kernel whose
 * rows are not split, or an epilogue on one rectangle of a GEMM's output (see epilogue.h). */
const cairn_failure *cairn_kernel_run_task(const cairn_op *op, const void *launch, int64_t task);
const cairn_failure *cairn_kernel_run_epilogue(const cairn_op *op, const void *launch, int64_t top,
                                               int64_t left, int64_t rows, int64_t columns);

#endif
