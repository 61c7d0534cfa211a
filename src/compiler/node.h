/* A node is an op while it is being compiled. Its operands point at placeholder buffers, one for
 * each slot, so that the usual overlap and layout tests work on them. */
#ifndef CAIRN_COMPILER_NODE_H
#define CAIRN_COMPILER_NODE_H

#include "ir/opcode.h"
#include "ir/trace.h"

/* The position in the source trace of one op whose work a node does. */
typedef struct cairn_origin {
    int number;
    struct cairn_origin *next;
} cairn_origin;

typedef struct cairn_node {
    cairn_op op;
    int key; /* these two as in cairn_traced_op */
    uint64_t counter;
    bool is_fusible; /* a kernel in the form that cairn_fuse_pair writes */
    cairn_program *owned_program;
    cairn_origin *origins, *last_origin;
    /* The next op of the same launch: a GEMM's epilogue, or an independent kernel. */
    struct cairn_node *next;
    cairn_operand operands[];
} cairn_node;

static inline int cairn_slot_of(const cairn_operand *operand) {
    return operand->tensor.buffer ? operand->tensor.buffer->slot : CAIRN_NO_SLOT;
}

static inline bool cairn_has_slot(const cairn_operand *operand) {
    return operand->tensor.buffer != NULL;
}

static inline bool cairn_is_temporary(const cairn_operand *operand) {
    return operand->tensor.buffer && operand->tensor.buffer->home == CAIRN_HOME_ARENA;
}

/* Whether passes may rewrite the op. An empty kernel stays exactly as it was recorded. */
static inline bool cairn_is_rewritable_kernel(const cairn_op *op) {
    return cairn_op_is(op, CAIRN_HAS_PROGRAM) &&
           cairn_shape_count(op->kernel.rank, op->kernel.shape) > 0;
}

/* A launch succeeds or fails as a whole, so an op that may fail goes alone. */
static inline bool cairn_may_share_launch(const cairn_node *node) {
    return node->is_fusible && !cairn_has_other_effects(&node->op);
}

/* Copies the op, and its operands if it points to any. NULL if there is no memory. */
cairn_node *cairn_node_create(const cairn_op *op);

/* Takes a cairn_node or NULL, and frees the rest of its launch too. */
void cairn_node_free(void *node);

#endif
