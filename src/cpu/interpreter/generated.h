/* Runs a schedule: calls its generated loops, and interprets the instructions between them. */
#ifndef CAIRN_CPU_INTERPRETER_GENERATED_H
#define CAIRN_CPU_INTERPRETER_GENERATED_H

#include "cpu/interpreter/machine.h"

/* Runs one sweep of the schedule on the machine's current blocks. `first` and `last` say whether
 * they start and end their rows' chunk, and `lanes` carries a row's accumulators between blocks. */
void cairn_run_schedule(cairn_machine *machine, int sweep,
                        cairn_word (*lanes)[CAIRN_REDUCTION_LANES], bool first, bool last);

#endif
