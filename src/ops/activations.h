/* Activations: a table of elementwise functions, in which the rows of all others have no name. */
#ifndef CAIRN_OPS_ACTIVATIONS_H
#define CAIRN_OPS_ACTIVATIONS_H

#include "ops/function_entry.h"

extern const cairn_function_entry cairn_activations[CAIRN_FUNCTION_COUNT];

#endif
