/* Prepares a plan's ops to run, with generated code wherever it can be compiled. */
#ifndef CAIRN_CPU_GENERATE_H
#define CAIRN_CPU_GENERATE_H

#include "compiler/plan.h"
#include "cpu/executor.h"

/* There is a job for each of the plan's ops, on placeholder buffers. Each gets a launch from
 * malloc, which the caller frees even after a failure. */
cairn_status cairn_cpu_prepare_plan(const cairn_plan *plan, cairn_job *jobs);

/* The source of a job's generated loop `number`, from its parameter list on; NULL past the last. */
const char *cairn_cpu_source(const cairn_job *job, int number);

#endif
