/* Prepares a plan's ops to run, with generated code wherever it can be compiled. */
#ifndef CAIRN_CPU_GENERATE_H
#define CAIRN_CPU_GENERATE_H

#include "base/list.h"
#include "base/settings.h"
#include "compiler/plan.h"
#include "cpu/executor.h"

/* There is a job for each of the plan's ops, on placeholder buffers. Each gets a launch from
 * malloc, which the caller frees even after a failure. */
cairn_status cairn_cpu_prepare_plan(const cairn_plan *plan, cairn_job *jobs);

/* The source of a job's generated loop `number`, from its parameter list on; NULL past the last. */
const char *cairn_cpu_source(const cairn_job *job, int number);

/* Compiles routines for this CPU, with flags that let the compiler change no result. */
cairn_status cairn_cpu_build(const cairn_jit_settings *settings, const char *more_flags,
                             const char *prelude, const cairn_list *routines);

#endif
