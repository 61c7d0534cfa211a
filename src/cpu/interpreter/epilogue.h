/* Runs a GEMM's epilogue on each block of its output. The output counts as a matrix: its last axis
 * is the columns, and its other axes, in row-major order, are the rows. */
#ifndef CAIRN_CPU_INTERPRETER_EPILOGUE_H
#define CAIRN_CPU_INTERPRETER_EPILOGUE_H

#include "cpu/executor.h"
#include "cpu/interpreter/schedule.h"
#include "cpu/simd/isa.h"

enum { CAIRN_MAX_DIRECT_ARGUMENTS = 2 * CAIRN_MAX_KERNEL_OPERANDS };

/* One run of a launch, which its threads share. It must not move once it has begun. */
typedef struct cairn_epilogue {
    const cairn_job *job; /* NULL if the launch has no epilogue */
    _Atomic(const cairn_failure *) failure;

    /* An epilogue that is one generated loop is called directly, with arguments that are worked
     * out once for the launch. Otherwise `code` is NULL. */
    cairn_loop_code code;
    bool is_flat; /* in every operand, each row follows straight on from the one before */
    int argument_count;
    struct cairn_epilogue_argument {
        cairn_loop_argument first; /* for the output's first element */
        int operand;
        int bytes; /* of an element; 0 for a register, which does not move */
    } arguments[CAIRN_MAX_DIRECT_ARGUMENTS];
    cairn_word values[CAIRN_MAX_INSTRUCTIONS]; /* the per-op registers */
} cairn_epilogue;

/* `job` may be NULL. */
void cairn_epilogue_begin(cairn_epilogue *self, const cairn_job *job);

/* Runs it, if there is one, on a finished block. Threads may run different blocks at once. */
void cairn_epilogue_run(cairn_epilogue *self, int64_t top, int64_t left, int64_t rows,
                        int64_t columns);

static inline cairn_status cairn_epilogue_end(cairn_epilogue *self, const cairn_op *op) {
    return cairn_status_of_failure(op, atomic_load(&self->failure));
}

/* Where in the output one thread's GEMM starts. */
typedef struct cairn_epilogue_corner {
    cairn_epilogue *epilogue;
    int64_t top, left;
    bool is_transposed; /* the GEMM's rows are the output's columns */
} cairn_epilogue_corner;

/* Has the GEMM run the epilogue, if there is one, as it writes. The corner must outlast it. */
void cairn_epilogue_attach(cairn_epilogue_corner *corner, cairn_gemm *gemm);

#endif
