/* The passes between a module's import and its schedule, in their order. */
#ifndef CAIRN_TRITON_ANALYSIS_H
#define CAIRN_TRITON_ANALYSIS_H

#include "triton/module.h"

/* A block that is moved by one scalar after another is moved once, by their sum. Otherwise each
 * round of an unrolled loop would compute its addresses through all the rounds before it. */
void cairn_tt_merge_offsets(tt_module *module);

/* A loop that advances a block of pointers carries just the scalar offset instead. The block then
 * stays a function of its coordinates. */
void cairn_tt_carry_offsets(tt_module *module);

void cairn_tt_remove_dead_code(tt_module *module);

/* Numbers the nodes that can fail or warn, and finds where each access may go. */
void cairn_tt_find_sites(tt_module *module);

#endif
