/* What the CPU has for each opcode: the three steps of cpu.h. */
#ifndef CAIRN_CPU_EXECUTOR_H
#define CAIRN_CPU_EXECUTOR_H

#include "ir/op.h"

typedef struct cairn_executor {
    size_t (*launch_size)(const cairn_op *op);
    size_t (*prepare)(const cairn_op *op, void *launch);
    cairn_status (*run)(const cairn_op *op, const void *launch, void *workspace);
} cairn_executor;

extern const cairn_executor cairn_kernel_executor, cairn_matmul_executor, cairn_attention_executor,
    cairn_indexed_executor, cairn_line_executor;

#endif
