/* Reduces each row of a block of floats in float32, as Triton's kernels do. */
#ifndef CAIRN_CPU_SIMD_FOLDS_H
#define CAIRN_CPU_SIMD_FOLDS_H

#include <stdint.h>

typedef enum cairn_fold {
    CAIRN_FOLD_SUM,
    CAIRN_FOLD_MAX_NUMBER, /* these two give NaN only if there is nothing else */
    CAIRN_FOLD_MIN_NUMBER,
    CAIRN_FOLD_MAX,
    CAIRN_FOLD_MIN,
    CAIRN_FOLD_COUNT
} cairn_fold;

/* A row's length is a power of two, and at least this. */
enum { CAIRN_LEAST_FOLDED = 16 };

#endif
