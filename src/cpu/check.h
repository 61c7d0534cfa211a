/* The accuracy checker: compares a step's fused kernels with the recorded ops that they came from.
 */
#ifndef CAIRN_CPU_CHECK_H
#define CAIRN_CPU_CHECK_H

#include "cairn/graph.h"
#include "compiler/plan.h"

/* Runs the step as cairn_cpu_run_step does. A difference is printed, with the place where the
 * step's inputs were saved, and is no failure. The checker's own runs are not counted. */
cairn_status cairn_cpu_check_step(const cairn_plan *plan, int position,
                                  const cairn_random_key *keys, void *workspace,
                                  const cairn_accuracy_check *settings);

#endif
