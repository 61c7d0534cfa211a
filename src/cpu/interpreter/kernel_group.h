/* Runs horizontally fused kernels, which are independent, as one launch of the thread pool. */
#ifndef CAIRN_CPU_INTERPRETER_KERNEL_GROUP_H
#define CAIRN_CPU_INTERPRETER_KERNEL_GROUP_H

#include "cpu/executor.h"

cairn_status cairn_run_kernel_group(const cairn_job *jobs, int count, void *workspace);

#endif
