/* The state of one nest of loops over a block, and the values that it uses.
 *
 * One axis of the block runs along a box's columns, and another may run down its rows. In the
 * generated code, `top` and `left` place the box, `i` and `j` count within it, and `o` counts
 * through the other axes. */
#ifndef CAIRN_TRITON_EMIT_USES_H
#define CAIRN_TRITON_EMIT_USES_H

#include "triton/module.h"

typedef struct tt_writer {
    tt_arena *arena;
    tt_text text;
    int64_t blocks_size, scratch_size; /* what follows the blocks lasts for one node only */
    int attempts;
} tt_writer;

/* Which loop a value changes with. */
typedef enum tt_level { TT_PER_BOX, TT_PER_ROW, TT_PER_ELEMENT } tt_level;

/* How it changes within a box that has shrunk as far as need be. */
typedef enum tt_form { TT_STEADY, TT_AFFINE, TT_IRREGULAR } tt_form;

typedef struct tt_term {
    const char *text;
    bool is_known;
    int64_t value;
} tt_term;

typedef struct tt_terms {
    tt_term at, down, across;
} tt_terms;

enum { TT_MOST_OPERANDS = 3 };

/* A node, read with its axes along some of the nest's. */
typedef struct tt_use {
    const tt_node *node;
    tt_axes axes;
    bool is_read; /* from where it is kept, and not computed */
    struct tt_use *operands[TT_MOST_OPERANDS];
    tt_level level;
    tt_form form;
    bool has_affine_operand;

    tt_terms terms;      /* once the box's code has computed it */
    const char *staged;  /* a tt_affine for its values in memory, once they are there */
    const char *element; /* its variable in loop number `loop` */
    int loop;

    int attempt;
    struct tt_use *next; /* of the same node */
} tt_use;

typedef struct tt_loop {
    int number;
    tt_text per_row, per_element;
} tt_loop;

typedef struct tt_nest {
    tt_writer *writer;
    tt_arena *arena;
    const tt_node *root; /* NULL, or the node that it computes though that is kept */
    tt_type shape;
    int column_axis, row_axis; /* -1 if there is none */
    int32_t most_rows, most_columns;
    int attempt, temporaries, loops;

    tt_text per_box; /* this may shrink the box, and the loops that follow it may not */
    tt_text loops_text;
    tt_loop *loop;
    bool shrinks;
    int64_t stage_end;
    double cost, box_cost; /* of an element and of a box, in cycles */
} tt_nest;

/* `axes` says which of the nest's axes each of the node's follows. NULL gives NULL. */
tt_use *cairn_tt_use(tt_nest *nest, tt_node *node, tt_axes axes);

static inline const char *tt_c_type(const tt_node *node) {
    return tt_info(node->type.element).c_type;
}

static inline int tt_size(const tt_node *node) {
    return tt_info(node->type.element).size;
}

/* Whether a load or a store can take a whole box at once. */
static inline bool tt_is_regular(const tt_use *addresses, const tt_use *mask) {
    return addresses->form != TT_IRREGULAR && (!mask || mask->form == TT_STEADY);
}

#endif
