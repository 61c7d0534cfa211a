/* The table of elementwise functions. */
#ifndef CAIRN_OPS_FUNCTIONS_H
#define CAIRN_OPS_FUNCTIONS_H

#include "ops/kernel.h"

enum { CAIRN_MAX_FUNCTION_INPUTS = 4 };

typedef enum cairn_function_flag {
    /* The kinds that the promoted dtype may have. */
    CAIRN_TAKES_BOOL = 1 << CAIRN_KIND_BOOL,
    CAIRN_TAKES_INTEGER = 1 << CAIRN_KIND_INTEGER,
    CAIRN_TAKES_FLOAT = 1 << CAIRN_KIND_FLOAT,
    CAIRN_BECOMES_FLOAT = 1 << 3, /* other kinds are promoted to float32 */
    CAIRN_GIVES_BOOL = 1 << 4,
    CAIRN_HAS_CONDITION = 1 << 5, /* the first input is bool, and is not promoted */
    /* A single number is not first rounded to a 16-bit dtype, as on PyTorch's CPU. */
    CAIRN_KEEPS_NUMBERS = 1 << 6
} cairn_function_flag;

typedef struct cairn_function_entry {
    const char *name;
    int inputs;
    int promoted; /* the inputs after this many are parameters, and do not affect the dtype */
    unsigned flags;
    /* Takes the inputs in the working type. If it is NULL, the function is `primitive`. */
    cairn_ssa (*formula)(cairn_writer *w, const cairn_ssa *x);
    cairn_primitive primitive;
} cairn_function_entry;

/* NULL if there is no such function. */
const cairn_function_entry *cairn_find_function(cairn_function function);

/* A cheaper function that gives x to this power, or pow itself. */
const cairn_function_entry *cairn_find_power(double exponent, bool floating);

/* The entry's place in the table, and the reverse. */
int cairn_function_number(const cairn_function_entry *entry);
const cairn_function_entry *cairn_function_at(int number);

#endif
