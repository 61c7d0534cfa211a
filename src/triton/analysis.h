/* The passes between a module's import and its schedule, in their order. */
#ifndef CAIRN_TRITON_ANALYSIS_H
#define CAIRN_TRITON_ANALYSIS_H

#include "triton/module.h"

/* A loop that advances a block of pointers carries just the scalar offset instead. The block then
 * stays a function of its coordinates. */
void cairn_tt_carry_offsets(tt_module *module);

void cairn_tt_remove_dead_code(tt_module *module);

/* Numbers the nodes that can fail or warn, and finds where each access may go. */
void cairn_tt_find_sites(tt_module *module);

#endif
