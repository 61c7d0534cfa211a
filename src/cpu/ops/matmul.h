#ifndef CAIRN_CPU_OPS_MATMUL_H
#define CAIRN_CPU_OPS_MATMUL_H

#include "cpu/executor.h"

/* Runs `epilogue`, unless it is NULL, on each block of the output while that is in the cache. */
cairn_status cairn_run_matmul(const cairn_op *op, const void *launch, void *workspace,
                              const cairn_job *epilogue);

#endif
