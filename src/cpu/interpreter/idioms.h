/* An idiom is per-point work that is common enough to have a loop of its own, which reads its
 * operands where they lie and keeps its values in the CPU's registers. Eager mode has no generated
 * code, and would otherwise take a step through L1 for each broadcast, cast and sum. */
#ifndef CAIRN_CPU_INTERPRETER_IDIOMS_H
#define CAIRN_CPU_INTERPRETER_IDIOMS_H

#include "cpu/interpreter/blocking.h"

/* If the kernel is x * scale + shift, or has two such terms, runs one of `tasks` shares of it. */
bool cairn_run_affine_idiom(const cairn_op *op, const cairn_blocking *blocking, int64_t task,
                            int64_t tasks);

/* A program whose per-point work is just the float64 sums of a and of a * b. */
typedef struct cairn_sums_idiom {
    const cairn_instruction *reductions[2];
    int operands[2]; /* a and b */
} cairn_sums_idiom;

bool cairn_find_sums_idiom(const cairn_op *op, const cairn_blocking *blocking,
                           cairn_sums_idiom *out);

/* Gives both sums over the points [begin, end) of each of `count` rows, from row `first` on. */
void cairn_run_sums_idiom(const cairn_op *op, const cairn_blocking *blocking,
                          const cairn_sums_idiom *idiom, double *const sums[2], int64_t first,
                          int64_t count, int64_t begin, int64_t end);

#endif
