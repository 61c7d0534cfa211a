/* A row in the tables of elementwise functions. */
#ifndef CAIRN_OPS_FUNCTION_ENTRY_H
#define CAIRN_OPS_FUNCTION_ENTRY_H

#include "ops/kernel.h"

enum { CAIRN_FUNCTION_COUNT = CAIRN_ROUND_DECIMALS + 1, CAIRN_MAX_FUNCTION_INPUTS = 5 };

typedef enum cairn_function_flag {
    /* The kinds that the promoted dtype may have. */
    CAIRN_TAKES_BOOL = 1 << CAIRN_KIND_BOOL,
    CAIRN_TAKES_INTEGER = 1 << CAIRN_KIND_INTEGER,
    CAIRN_TAKES_FLOAT = 1 << CAIRN_KIND_FLOAT,
    CAIRN_BECOMES_FLOAT = 1 << 3, /* other kinds are promoted to float32 */
    CAIRN_GIVES_BOOL = 1 << 4,
    CAIRN_HAS_CONDITION = 1 << 5, /* the first input is bool, and is not promoted */
    /* A single number is not first rounded to a 16-bit dtype, as on PyTorch's CPU. */
    CAIRN_KEEPS_NUMBERS = 1 << 6,
    CAIRN_REFUSES_FLOAT64 = 1 << 7,
    CAIRN_REFUSES_16_BITS = 1 << 8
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

#endif
