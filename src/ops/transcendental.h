/* Transcendental functions: a table of elementwise functions, in which the rows of all others have
 * no name. */
#ifndef CAIRN_OPS_TRANSCENDENTAL_H
#define CAIRN_OPS_TRANSCENDENTAL_H

#include "ops/function_entry.h"

extern const cairn_function_entry cairn_transcendental[CAIRN_FUNCTION_COUNT];

#endif
