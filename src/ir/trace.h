/* A trace is a sequence of ops as plain data. Its operands name slots by number, and not the user's
 * buffers, so that what memory stands behind each slot can be decided for each run. */
#ifndef CAIRN_IR_TRACE_H
#define CAIRN_IR_TRACE_H

#include "base/list.h"
#include "ir/op.h"

/* Far above any model's step, and low enough that a runaway loop fails before memory does. */
enum { CAIRN_MAX_TRACED_OPS = 1 << 21, CAIRN_NO_KEY = -1, CAIRN_NO_SLOT = -1 };

typedef enum cairn_slot_kind {
    CAIRN_SLOT_EXTERNAL,  /* the user's own buffer, the same at every run */
    CAIRN_SLOT_PARAMETER, /* each call gives it a buffer */
    CAIRN_SLOT_TEMPORARY  /* made and freed while recording: the compiler may move or remove it */
} cairn_slot_kind;

typedef struct cairn_slot {
    size_t size;
    cairn_slot_kind kind;
    bool is_pinned; /* host memory */
    int parameter;  /* its number, if it is one */
} cairn_slot;

/* Its tensor has no buffer. */
typedef struct cairn_traced_operand {
    cairn_operand operand;
    int slot; /* or CAIRN_NO_SLOT */
} cairn_traced_operand;

typedef struct cairn_traced_op {
    cairn_op op;       /* with no pointer to operands; its name and scalars are the trace's */
    int first_operand; /* in the trace's list, where the others follow it */
    /* An op that draws random numbers takes this one of a run's keys, moved on by `counter`. */
    int key;
    uint64_t counter;
} cairn_traced_op;

/* Zero is its initial state. */
typedef struct cairn_trace {
    cairn_traced_op *ops;
    cairn_traced_operand *operands;
    cairn_slot *slots;
    int op_count, operand_count, slot_count;
    int op_capacity, operand_capacity, slot_capacity;
    cairn_list names, scalars;
} cairn_trace;

static inline cairn_traced_operand *cairn_operands_of(const cairn_trace *trace, int op) {
    return &trace->operands[trace->ops[op].first_operand];
}

static inline cairn_random_key cairn_key_of(const cairn_traced_op *op,
                                            const cairn_random_key *keys) {
    return (cairn_random_key){keys[op->key].seed, keys[op->key].offset + op->counter};
}

/* Adds a copy of the op, its name and its scalars, with no key and no slots yet. */
cairn_status cairn_trace_add_op(cairn_trace *trace, const cairn_op *op);
void cairn_trace_remove_last_op(cairn_trace *trace);

void cairn_trace_clear(cairn_trace *trace);

/* Stands for a slot's buffer where no memory is touched, such as while compiling. */
cairn_buffer cairn_placeholder_for(const cairn_trace *trace, int slot);

#endif
