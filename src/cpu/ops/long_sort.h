/* A sort or top-k of a few long lines, such as a vocabulary's scores, among many threads. */
#ifndef CAIRN_CPU_OPS_LONG_SORT_H
#define CAIRN_CPU_OPS_LONG_SORT_H

#include "ir/op.h"

typedef struct cairn_long_sort {
    int64_t count; /* of the ranges that each line is cut into, or 0 if lines share well enough */
    int64_t lines, length, wanted;
} cairn_long_sort;

/* The first `wanted` items of each line are kept. */
cairn_long_sort cairn_plan_long_sort(int64_t lines, int64_t length, int64_t wanted);

size_t cairn_long_sort_workspace(const cairn_long_sort *plan);

void cairn_run_long_sort(const cairn_op *op, const cairn_long_sort *plan, void *workspace);

#endif
