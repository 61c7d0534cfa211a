/* A listing is a recorded sequence of ops. Its operands name slots, not the user's buffers, so that
 * what memory stands behind each can be decided later. */
#ifndef CAIRN_IR_TRACE_H
#define CAIRN_IR_TRACE_H

#include "base/list.h"
#include "ir/op.h"

/* Far above any model's step, and low enough that a runaway loop fails before memory does. */
enum { CAIRN_MAX_LISTED_OPS = 1 << 21, CAIRN_NO_KEY = -1 };

typedef enum cairn_standing {
    CAIRN_VISIBLE,  /* the user's own buffer */
    CAIRN_BOUND,    /* a parameter: each run gives it a buffer */
    CAIRN_TEMPORARY /* made and freed while recording: the compiler may move or remove it */
} cairn_standing;

typedef struct cairn_slot {
    cairn_buffer buffer; /* what operands point at; it comes first, so each leads to its slot */
    int number;
    cairn_standing standing;
    cairn_buffer *real;
    int parameter;               /* of a bound slot */
    int64_t shift;               /* from an offset in the slot to the one in `real` */
    struct cairn_slot *stand_in; /* what the plan reads in its place, if its op was a repeat */

    /* What the compiled plan does with it. */
    cairn_extent reach;
    int alignment;
    bool is_written;
    int64_t arena_offset; /* of a temporary; -1 if no op of the plan needs it */
} cairn_slot;

/* Numbers the recorded ops that a node does the work of. */
typedef struct cairn_origin {
    int number;
    struct cairn_origin *next;
} cairn_origin;

typedef struct cairn_node {
    cairn_op op;
    /* An op that draws takes one of a run's keys, moved on by `counter`. */
    int key;
    uint64_t counter;

    cairn_program *own_program; /* set if the node must free its program */
    cairn_origin *origins, *last_origin;
    /* The next op of the same launch: a matmul's epilogue, or a kernel's independent sibling. */
    struct cairn_node *next;
    void *launch; /* the executor's, from malloc */
    size_t workspace;
    /* In this run. */
    bool skipped, mutes_checks; /* as its cairn_taint says */
    cairn_status status;        /* set only in a step that has failed */
    cairn_operand operands[];
} cairn_node;

/* Zero is its initial state. It owns all that it lists. */
typedef struct cairn_listing {
    cairn_list nodes, slots, names;
} cairn_listing;

/* NULL for an operand with no buffer. */
static inline cairn_slot *cairn_slot_of(const cairn_operand *operand) {
    return (cairn_slot *)operand->tensor.buffer;
}

static inline cairn_random_key cairn_key_of(const cairn_node *node, const cairn_random_key *keys) {
    return (cairn_random_key){keys[node->key].seed, keys[node->key].offset + node->counter};
}

/* Gives every node of the step this status, unless it is CAIRN_OK. */
static inline void cairn_fail_step(cairn_node *step, cairn_status status) {
    for (cairn_node *node = step; status != CAIRN_OK && node; node = node->next)
        node->status = status;
}

/* A node with a copy of the op and its operands. NULL if there is no memory. */
cairn_node *cairn_node_create(const cairn_op *op);

/* Takes a cairn_node or NULL, and frees the rest of its launch too. */
void cairn_node_free(void *node);

/* Adds a node with a copy of the op, and of its name. */
cairn_status cairn_listing_add(cairn_listing *listing, const cairn_op *op, cairn_node **out);
cairn_status cairn_listing_add_slot(cairn_listing *listing, cairn_buffer *real, cairn_slot **out);
void cairn_listing_clear(cairn_listing *listing);

#endif
