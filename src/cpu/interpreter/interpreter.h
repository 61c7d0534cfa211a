/* Ways to run a kernel, besides its executor's. */
#ifndef CAIRN_CPU_INTERPRETER_INTERPRETER_H
#define CAIRN_CPU_INTERPRETER_INTERPRETER_H

#include "cpu/executor.h"

/* Runs a short op, which needs no launch. False if there was no memory to run it in. */
bool cairn_cpu_run_short(const cairn_op *op, int64_t points);

/* Parts of a kernel, for a launch that it shares. Each runs on this thread: one task of a tiling
 * that is not split, or one block of an epilogue. */
const cairn_failure *cairn_kernel_run_task(const cairn_op *op, const void *launch, int64_t task);
const cairn_failure *cairn_kernel_run_block(const cairn_op *op, const void *launch, int64_t top,
                                            int64_t left, int64_t rows, int64_t columns);

#endif
