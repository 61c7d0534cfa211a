/* Finding an elementwise function. Its number is its cairn_function, or a power's. */
#ifndef CAIRN_OPS_FUNCTIONS_H
#define CAIRN_OPS_FUNCTIONS_H

#include "ops/function_entry.h"

/* The number of a cheaper function that gives x to this power, or of pow itself. */
int cairn_find_power(double exponent, bool floating);

const cairn_function_entry *cairn_function_at(int number);

#endif
