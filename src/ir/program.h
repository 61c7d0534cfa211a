/* A program is the body of a kernel op: a short list of instructions in SSA form.
 *
 * It runs once for each point of the op's shape. The points that differ only along the reduced axes
 * form a row. At each point, every load happens before any store. */
#ifndef CAIRN_IR_PROGRAM_H
#define CAIRN_IR_PROGRAM_H

#include "base/status.h"
#include "ir/dtype.h"

enum {
    CAIRN_MAX_INSTRUCTIONS = 192,
    CAIRN_MAX_KERNEL_OPERANDS = 16,
    CAIRN_MAX_SCALARS = 20,
    CAIRN_MAX_REDUCTIONS = 8
};

typedef enum cairn_primitive {
#define PRIMITIVE(name, arity) CAIRN_P_##name,
#include "ir/primitives.def"
    CAIRN_ARITHMETIC_COUNT,
    CAIRN_P_CONSTANT = CAIRN_ARITHMETIC_COUNT,
    CAIRN_P_SCALAR, /* the op's scalar `number` */
    CAIRN_P_LOAD,   /* from operand `number` */
    CAIRN_P_STORE,
    CAIRN_P_INDEX, /* operand `number` has no buffer: its offset and strides give an I64 */
    /* 32 bits of Philox draw `detail`, for the index that operand `number` gives. The key is the
     * op's, unless a per-op argument gives a seed. */
    CAIRN_P_RANDOM,
    CAIRN_P_NARROW, /* what storing as dtype `detail` and loading again would give */
    CAIRN_P_EXPAND, /* repeats a value of a lower level */
    CAIRN_P_REDUCE, /* reduces a row with cairn_reducer `detail`; `number` counts the reductions */
    CAIRN_P_CHECK   /* fails the op with `failure` unless the argument is true */
} cairn_primitive;

/* What a value may vary with. An instruction's arguments have its own level, except for EXPAND,
 * REDUCE and RANDOM. */
typedef enum cairn_level { CAIRN_PER_OP, CAIRN_PER_ROW, CAIRN_PER_POINT } cairn_level;

/* Reductions accumulate in the 64-bit type of the argument's kind. */
typedef enum cairn_reducer {
    CAIRN_REDUCE_SUM,
    CAIRN_REDUCE_PRODUCT,
    CAIRN_REDUCE_MAX,
    CAIRN_REDUCE_MIN,
    CAIRN_REDUCER_COUNT
} cairn_reducer;

typedef struct cairn_failure {
    cairn_status status;
    const char *message;
} cairn_failure;

/* The position of the instruction that makes a value. */
typedef int cairn_ssa;

typedef struct cairn_instruction {
    uint8_t primitive; /* a cairn_primitive */
    uint8_t type;      /* the result's cairn_type */
    uint8_t level;     /* a cairn_level */
    uint8_t arity;
    uint8_t arguments[3];
    uint8_t number;
    uint8_t detail;       /* for LOAD and STORE, the operand's dtype */
    bool survives_checks; /* a STORE that is right even if a check fails; only fusion makes one */

    /* How it runs, which cairn_analyze_program works out. */
    uint8_t depth;   /* the reductions in a chain before this value is known */
    uint8_t reg;     /* among the registers of its level */
    bool in_place;   /* a LOAD that may be read where it lies; a STORE that its maker may write */
    bool invariant;  /* repeats a per-op value, so it is the same in every block */
    uint16_t sweeps; /* bit p: a long row's sweep p needs this per-point instruction */

    union {
        cairn_word constant;
        const cairn_failure *failure;
    };
} cairn_instruction;

static inline bool cairn_names_operand(const cairn_instruction *instruction) {
    return instruction->primitive >= CAIRN_P_LOAD && instruction->primitive <= CAIRN_P_RANDOM;
}

/* Never changed once built, and shared by every op that uses it. */
typedef struct cairn_program {
    int length;
    int operand_count, scalar_count, reduction_count;
    int draw_count;   /* from the op's key */
    int random_count; /* of RANDOM instructions */
    int sweep_count;  /* over a row: one more than the longest chain of reductions */
    int registers[3]; /* for each level */
    int point_bytes;  /* of the widest per-point value */
    bool has_checks;
    bool is_plain; /* it has no rows, index, draw or check, and stores at every point */
    cairn_instruction instructions[];
} cairn_program;

static inline bool cairn_sweep_visits_points(const cairn_program *program, int sweep) {
    for (int i = 0; i < program->length; i++)
        if (program->instructions[i].sweeps >> sweep & 1)
            return true;
    return false;
}

/* Whether the arithmetic primitive is defined for arguments of this type, and what it gives. */
bool cairn_primitive_result(cairn_primitive primitive, cairn_type type, cairn_type *result);
int cairn_primitive_arity(cairn_primitive primitive);

/* Drops unused instructions, then fills in the counts and how each instruction runs. */
void cairn_analyze_program(cairn_program *program);

#endif
