/* What the CPU has for each opcode: the three steps of cpu.h. */
#ifndef CAIRN_CPU_EXECUTOR_H
#define CAIRN_CPU_EXECUTOR_H

#include "ir/op.h"

typedef struct cairn_executor {
    size_t (*launch_size)(const cairn_op *op);
    size_t (*prepare)(const cairn_op *op, void *launch);
    cairn_status (*run)(const cairn_op *op, const void *launch, void *workspace);
} cairn_executor;

extern const cairn_executor cairn_kernel_executor, cairn_matmul_executor,
    cairn_group_matmul_executor, cairn_attention_executor, cairn_indexed_executor,
    cairn_line_executor;

static inline cairn_status cairn_status_of_failure(const cairn_op *op,
                                                   const cairn_failure *failure) {
    return failure ? CAIRN_FAIL(failure->status, "%s: %s", op->name, failure->message) : CAIRN_OK;
}

/* Parts of a kernel, for a launch that it shares. Each runs on this thread: one task of a tiling
 * that is not split, or one block of an epilogue. */
const cairn_failure *cairn_kernel_run_task(const cairn_op *op, const void *launch, int64_t task);
const cairn_failure *cairn_kernel_run_block(const cairn_op *op, const void *launch, int64_t top,
                                            int64_t left, int64_t rows, int64_t columns);

/* Runs `epilogue`, unless it is NULL, on each block of the output while that is in the cache. */
cairn_status cairn_run_matmul(const cairn_op *op, const void *launch, void *workspace,
                              const cairn_op *epilogue, const void *epilogue_launch);

#endif
