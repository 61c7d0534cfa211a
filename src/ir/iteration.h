/* An op's iteration space: the loops that it runs, and which elements of each operand an iteration
 * touches. It is all that the tiler needs in order to cut an op into smaller ones. */
#ifndef CAIRN_IR_ITERATION_H
#define CAIRN_IR_ITERATION_H

#include "ir/op.h"

/* A matmul has its output's axes, and K. */
enum { CAIRN_MAX_LOOPS = CAIRN_MAX_RANK + 1, CAIRN_NO_AXIS = -1, CAIRN_NO_OPERAND = -1 };

typedef enum cairn_axis_kind {
    CAIRN_AXIS_PARALLEL, /* its iterations are independent */
    CAIRN_AXIS_ORDERED,  /* the iterations of all such axes must run in row-major order */
    CAIRN_AXIS_REDUCED,  /* a sum runs along it, so a cut needs partial results (cairn_split) */
    CAIRN_AXIS_WHOLE     /* it cannot be cut */
} cairn_axis_kind;

/* Iteration i touches the operand's elements [i * stride, (i + 1) * stride) along its own `axis`.
 * The stride is 1, except for the query heads that share one key head. Where `divisor` iterations
 * share an element, as a packed weight's rows share a panel, it touches element i / divisor. */
typedef struct cairn_index_map {
    int axis; /* CAIRN_NO_AXIS if every iteration touches the same elements */
    int64_t stride, divisor;
} cairn_index_map;

typedef struct cairn_iteration_axis {
    int64_t size;
    int64_t unit; /* it is cut only at multiples of this, which each map's divisor divides */
    cairn_axis_kind kind;
    cairn_index_map maps[CAIRN_MAX_KERNEL_OPERANDS];
} cairn_iteration_axis;

/* An operand's axis that no map names is touched whole by every iteration. */
typedef struct cairn_iteration_space {
    int rank;
    int indirect_operand; /* only the values of indices say which of its elements are touched */
    int64_t indirect_run; /* if not 0, an index touches so many bytes, from the one that it picks */
    /* NULL, or it finishes a tile whose operands the maps have narrowed, where a map cannot say
     * what is touched, as under a sliding window. It may set the tile's attributes too. */
    void (*narrow)(cairn_op *tile, const cairn_op *whole, const int64_t *starts,
                   const int64_t *sizes);
    cairn_iteration_axis axes[CAIRN_MAX_LOOPS];
} cairn_iteration_space;

/* Adds an axis with a unit of 1, along which no operand moves yet. */
cairn_iteration_axis *cairn_add_axis(cairn_iteration_space *space, int64_t size,
                                     cairn_axis_kind kind);

/* Maps it to the operand's axis `own`, unless the operand lacks that or is broadcast along it. */
void cairn_follow_axis(cairn_iteration_axis *axis, const cairn_op *op, int operand, int own);

/* The `iterate` column of ir/opcodes.def. */
#define OPCODE(constant, name, traits, validate, iterate, in_place, draws, same, executor)         \
    void cairn_##iterate(const cairn_op *op,                                                       \
                         cairn_iteration_space *space); /* NOLINT(*-redundant-declaration) */
#include "ir/opcodes.def"

#endif
