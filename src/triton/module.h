/* A kernel in SSA form: one list of nodes, in which labels and jumps are the only control flow. A
 * node comes after its operands, and only a loop jumps backwards. */
#ifndef CAIRN_TRITON_MODULE_H
#define CAIRN_TRITON_MODULE_H

#include "triton/arena.h"
#include "triton/functions.h"

/* Each with its operands. One in brackets may be NULL. */
typedef enum tt_kind {
    /* These four are scalars. `number` counts the pointers or the other parameters, or is an axis
     * of the grid, or holds the bits. */
    TT_POINTER_PARAMETER,
    TT_SCALAR_PARAMETER,
    TT_GRID_QUERY,
    TT_CONSTANT,
    TT_RANGE,  /* counts up from `number` */
    TT_VIEW,   /* source; it broadcasts, transposes or slices, by `axes` */
    TT_APPLY,  /* the arguments of `function` */
    TT_GATHER, /* copy, indices; along axis `number` */
    TT_LOAD,   /* addresses, [mask], [a scalar for where the mask is false] */
    TT_STORE,  /* addresses, [mask], values */
    TT_ATOMIC, /* addresses, [mask], the later arguments of `function` */
    TT_ASSERT, /* condition */
    TT_COPY,   /* source; it puts that in memory, in row-major order, and may reshape it */
    TT_DOT,    /* copy, copy, [copy to add] */
    /* These three take copies, and have a `body`. The first two work along axis `number`. */
    TT_REDUCE,
    TT_SCAN,
    TT_MAP,
    TT_RESULT,    /* one of those three */
    TT_ARGUMENT,  /* of a body */
    TT_HISTOGRAM, /* copy, [copy of a mask] */
    TT_PRINT,     /* [copy]; `number` is a tt_print_format */
    TT_LABEL,
    TT_PHI,  /* value `number` of the jumps to `label` */
    TT_JUMP, /* [condition], then a value for each phi */
} tt_kind;

enum { TT_ADDRESSES, TT_MASK, TT_VALUES, TT_OTHER = TT_VALUES };

typedef enum tt_print_format {
    TT_PRINT_SIGNED,
    TT_PRINT_UNSIGNED,
    TT_PRINT_HEX,
    TT_PRINT_FLOAT
} tt_print_format;

/* For each axis of a value, the axis of another that it follows, or a fixed index. */
enum { TT_AT_ZERO = -1, TT_AT_ONE = -2 };
typedef struct tt_axes {
    int8_t of[TT_MAX_RANK];
} tt_axes;

/* Where a value is kept, which the schedule decides. */
typedef enum tt_place {
    TT_LAZY,     /* nowhere: each loop that needs it computes it */
    TT_VARIABLE, /* a scalar */
    TT_STORED,   /* in scratch memory of its own, or else in that of its `home` */
    TT_ALIAS     /* a copy of a value that is in memory already */
} tt_place;

typedef struct tt_node tt_node;

/* A function of scalars. Its nodes lie before the one that runs it. */
typedef struct tt_body {
    tt_array arguments, yields, results;
    tt_node *first, *last;
} tt_body;

typedef struct tt_schedule {
    tt_place place;
    int position;
    int segment;         /* counts the labels and jumps before it */
    int first, last;     /* the positions between which it must be kept */
    int weight, depth;   /* the work of computing it, and how far it lies from a loop's result */
    const tt_node *user; /* the node whose loops read it */
    bool has_many_users; /* or is read more than once, through a broadcast */
    bool is_index;       /* addresses or masks are computed from it */
    const tt_node *home; /* the phi that it is about to become */
    int64_t offset;      /* in the scratch memory */
    struct tt_use *uses; /* by the latest nests of loops */
} tt_schedule;

struct tt_node {
    tt_kind kind;
    tt_type type;
    tt_array operands;
    int64_t number;
    const tt_function *function;
    tt_axes axes;
    tt_body *body;
    tt_node *label;       /* of a phi or a jump */
    tt_array phis, jumps; /* of a label */
    const char *text;     /* a parameter's name, or a message */
    const char *location; /* as Triton's IR gives it */
    bool is_in_body;
    bool is_address;        /* it is computed from a pointer parameter */
    bool is_loaded_address; /* a pointer that is made of an integer which is not */
    bool is_dot_factor;     /* a copy that may have any strides */
    bool is_reversed;       /* a scan */
    tt_node *previous, *next;

    /* From the analysis. */
    int visit;
    int site;           /* of a node that can fail or warn */
    tt_array origins;   /* the pointer parameters that an access may go through */
    bool may_use_table; /* it may go through a loaded address too */
    bool is_written;    /* a pointer parameter */
    tt_schedule schedule;
};

typedef struct tt_module {
    tt_arena *arena;
    const char *name;
    tt_array parameters, sites;
    tt_node *first, *last;
    bool is_in_order; /* it has atomics or volatile loads, or prints */
    int visits;

    /* For new nodes. */
    tt_node *before; /* NULL to append */
    const char *location;
    int body_depth, node_count;
} tt_module;

/* Makes a node, and cairn_tt_insert puts it in the list. */
tt_node *cairn_tt_make(tt_module *module, tt_kind kind, const tt_type *type, int count,
                       tt_node *const *operands);
tt_node *cairn_tt_insert(tt_module *module, tt_node *node);
void cairn_tt_remove(tt_module *module, tt_node *node);

#define TT_NODES(...)                                                                              \
    (sizeof((tt_node *[]){__VA_ARGS__}) / sizeof(void *)), (tt_node *[]) {                         \
        __VA_ARGS__                                                                                \
    }

static inline tt_node *tt_add(tt_module *module, tt_kind kind, const tt_type *type, int count,
                              tt_node *const *operands) {
    return cairn_tt_insert(module, cairn_tt_make(module, kind, type, count, operands));
}

static inline tt_node *tt_at(tt_array nodes, int index) {
    return nodes.items && index < nodes.count ? nodes.items[index] : NULL;
}

static inline tt_node *tt_operand(const tt_node *node, int index) {
    return tt_at(node->operands, index);
}

static inline tt_node *tt_incoming(const tt_node *phi, int jump) {
    return tt_operand(tt_at(phi->label->jumps, jump), 1 + (int)phi->number);
}

/* The scalar that each element of the value equals, if that is plain to see. */
static inline tt_node *tt_uniform(tt_node *value) {
    tt_node *source = value->kind == TT_VIEW ? tt_operand(value, 0) : value;
    return value->type.rank == 0 ? value : source->type.rank == 0 ? source : NULL;
}

/* Whether it is a lazy transposition of a matrix. */
static inline bool tt_is_turned(const tt_node *node) {
    return node->kind == TT_VIEW && node->schedule.place == TT_LAZY && node->type.rank == 2 &&
           tt_operand(node, 0)->type.rank == 2 && node->axes.of[0] == 1 && node->axes.of[1] == 0;
}

static inline bool tt_has_value(const tt_node *node) {
    return node->kind != TT_STORE && node->kind != TT_ASSERT && node->kind != TT_PRINT &&
           node->kind != TT_LABEL && node->kind != TT_JUMP && !node->body;
}

static inline bool tt_writes(const tt_node *node) {
    return node->kind == TT_STORE || node->kind == TT_ATOMIC;
}

#endif
