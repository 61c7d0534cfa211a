/* What each opcode means to the code that does not run it: validation, CSE, the memory plan and
 * tiling. Those ask here, and never test an opcode. The table is ir/opcodes.def. */
#ifndef CAIRN_IR_OPCODE_H
#define CAIRN_IR_OPCODE_H

#include "ir/iteration.h"

typedef enum cairn_trait {
    CAIRN_HAS_PROGRAM = 1, /* its attributes are a cairn_kernel_attributes */
    CAIRN_IS_GEMM = 2,     /* it streams weights, and can run an epilogue on its output */
    CAIRN_MAY_FAIL = 4,    /* on its inputs' values, so it runs even if nothing reads its outputs */
    CAIRN_FAILS_BEFORE_WRITING = 8,
    CAIRN_HAS_OPTIONAL_OUTPUTS = 64, /* any output but operand 0 may be left out */
    /* Nothing is known of what it does. It may have any number of operands, which may overlap. */
    CAIRN_IS_OPAQUE = 16,
    /* It is no launch: it keeps the thread's float mode, and may have state that runs share. */
    CAIRN_IS_HOST_CODE = 128,
    /* Its bits depend on no stride. Its operands of CAIRN_IMAGE_RANK axes are fastest when their
     * channels are innermost, which the layout pass arranges. */
    CAIRN_TAKES_IMAGES = 32,
    /* It stands for plain ops, which depend on an operand's values: see ir/groups.h. */
    CAIRN_HAS_GROUPS = 256,
    /* Its operands' values say what it touches, so its executor cuts it as it runs: cairn_steps. */
    CAIRN_RUNS_IN_STEPS = 512
} cairn_trait;

/* Whether an output may be the very same elements as an input. */
typedef enum cairn_in_place {
    CAIRN_NOT_IN_PLACE,
    CAIRN_IN_PLACE_IN_ORDER,   /* yes, but an element's result depends on earlier elements too */
    CAIRN_IN_PLACE_ELEMENTWISE /* yes, and each element of the input reaches only itself */
} cairn_in_place;

typedef struct cairn_opcode_info {
    const char *name;
    unsigned traits;
    /* Checks that operands which are each sound fit the opcode and each other. */
    cairn_status (*validate)(const cairn_op *op);
    /* Adds the op's iteration axes, and each operand's index map. */
    void (*iterate)(const cairn_op *op, cairn_iteration_space *space);
    cairn_in_place (*in_place)(const cairn_op *op, int input);
    int (*draws)(const cairn_op *op); /* Philox draws that it takes from its generator */
    bool (*same_attributes)(const cairn_op *a, const cairn_op *b);
} cairn_opcode_info;

extern const cairn_opcode_info cairn_opcodes[CAIRN_OPCODE_COUNT];

static inline const cairn_opcode_info *cairn_info_of(const cairn_op *op) {
    return &cairn_opcodes[op->opcode];
}

static inline bool cairn_op_is(const cairn_op *op, cairn_trait trait) {
    return cairn_info_of(op)->traits & trait;
}

/* Whether the op may fail, or do anything else besides writing its outputs. */
static inline bool cairn_has_other_effects(const cairn_op *op) {
    return cairn_op_is(op, CAIRN_MAY_FAIL) ||
           (cairn_op_is(op, CAIRN_HAS_PROGRAM) && op->kernel.program->has_checks);
}

static inline int cairn_op_draw_count(const cairn_op *op) {
    return cairn_info_of(op)->draws(op);
}

/* An op that passes touches nothing outside its operands, which must each be sound. */
cairn_status cairn_op_validate(const cairn_op *op);

void cairn_op_iterate(const cairn_op *op, cairn_iteration_space *out);

/* Whether the op gives the right result when its input `read` overlaps its output `written`. */
bool cairn_op_tolerates_overlap(const cairn_op *op, int read, int written);

#endif
