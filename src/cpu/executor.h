/* An executor is the set of functions that run one opcode on the CPU. The last column of
 * ir/opcodes.def names it. */
#ifndef CAIRN_CPU_EXECUTOR_H
#define CAIRN_CPU_EXECUTOR_H

#include "ir/opcode.h"

/* An op that is ready to run. */
typedef struct cairn_job {
    cairn_op op;
    /* The launch configuration: which kernel runs, and how threads share the work. It holds no
     * address of a tensor, and is aligned for int64_t. */
    void *launch;
    size_t workspace; /* bytes of scratch memory, not kept between ops */

    /* The fields below belong to the current run. */
    bool skipped, mutes_checks; /* because of earlier failures; see cairn_taint */
    cairn_status status;        /* set only when its launch has failed */
} cairn_job;

enum { CAIRN_MAX_SWEEPS = CAIRN_MAX_REDUCTIONS + 1, CAIRN_MAX_PARTS = 2 };

/* How an op runs when it is tiled along its reduced axes, as in split-K. The points along those
 * axes, in row-major order, fall into units that the kernel accumulates separately anyway, so a
 * split between units changes no bit. The op makes one or more sweeps over the units, and keeps
 * partial results in between. */
typedef struct cairn_split {
    int64_t unit; /* points */
    size_t partials, workspace;
    bool helps_one_unit; /* its sweeps each touch so much less that even one unit gains */
    int sweep_count;
    struct {
        uint32_t operands;  /* a bit for each operand that the sweep touches */
        bool is_first_only; /* it needs only the first unit, as it just finishes the results */
    } sweeps[CAIRN_MAX_SWEEPS];
} cairn_split;

/* Some consecutive units of one sweep. */
typedef struct cairn_split_range {
    int sweep;
    int64_t first, count;
} cairn_split_range;

/* One run of an op that plans its own steps. Planning reads only the operands that say what is
 * touched, and keeps its state in the workspace. */
typedef struct cairn_steps {
    void *workspace;
    size_t workspace_size;
    int64_t taken; /* before this one; the caller counts them */
    bool is_last;  /* planning sets it */
    /* Both are NULL if all is in RAM. Planning names each slice that its next piece of work would
     * touch, and then asks whether the step has room for those. Its first piece always has. */
    void (*touch)(struct cairn_steps *self, const cairn_operand *slice);
    bool (*admit)(struct cairn_steps *self);
} cairn_steps;

typedef struct cairn_executor {
    size_t (*launch_size)(const cairn_op *op);
    size_t (*prepare)(const cairn_op *op, void *launch); /* returns the workspace's size */
    cairn_status (*run)(const cairn_op *op, const void *launch, void *workspace);
    /* Only for a GEMM. Runs `epilogue`, unless it is NULL, on each block of the output while that
     * is in the cache. */
    cairn_status (*run_with_epilogue)(const cairn_op *op, const void *launch, void *workspace,
                                      const cairn_job *epilogue);
    /* Only for a GEMM, and may be NULL. Not 0 if this launch can read B packed, should that be a
     * weight with the strides (1, K): the bytes of the words that its strips are transposed by. The
     * buffer's is_packed says whether it is, but only while the launch runs. */
    int (*packed_word_size)(const cairn_op *op, const void *launch);
    /* Only for a group's member (ir/groups.h) that needs workspace: enough for it, and for the same
     * op with fewer rows or a shorter K. */
    size_t (*most_workspace)(const cairn_op *op);

    /* The rest serves the tiler, and may be NULL. */

    /* Records in the op the parts of its reduction order that depend on its sizes, so that tiles
     * copied from it keep that order. It may forbid tiling along an axis. */
    void (*fix_order)(cairn_op *op, cairn_iteration_space *space);
    /* Takes the place of `prepare`, for a tile that can reuse the whole op's generated code. */
    void (*prepare_tile)(cairn_job *tile, const cairn_job *whole);

    /* Divides an op that has no axis left to cut into parts that have: the same op, each with some
     * outputs left out. Gives their count, and for each a bit for those operands. */
    int (*divide)(const cairn_op *op, uint32_t left_out[CAIRN_MAX_PARTS]);

    /* Only for an op with reduced axes. */
    void (*plan_split)(const cairn_job *job, cairn_split *out);
    cairn_status (*run_split)(const cairn_job *job, cairn_split_range range, void *partials,
                              void *workspace);

    /* Only for an op with an indirect operand, such as a gather's table. `find_pages` checks the
     * indices and, if `picked` is given, sets a flag for each huge page that they select, counting
     * from byte `base` of the operand's buffer. `run_window` runs the op for just the elements in
     * that byte range of the buffer. */
    cairn_status (*find_pages)(const cairn_job *job, int64_t base, atomic_bool *picked);
    void (*run_window)(const cairn_job *job, cairn_extent window);

    /* Only for an op that runs in steps. With fewer threads it needs less workspace: the first
     * gives the most within `bytes`, or else its least. */
    size_t (*fit_workspace)(const cairn_op *op, size_t bytes);
    cairn_status (*plan_step)(const cairn_op *op, cairn_steps *steps);
    void (*run_step)(cairn_steps *steps);
} cairn_executor;

#define OPCODE(constant, name, traits, validate, iterate, in_place, draws, same, executor)         \
    extern const cairn_executor cairn_##executor##_executor; /* NOLINT(*-redundant-declaration) */
#include "ir/opcodes.def"

/* A bit for each operand that has this access, as a sweep lists them. */
static inline uint32_t cairn_operands_with(const cairn_op *op, cairn_access access) {
    uint32_t operands = 0;
    for (int i = 0; i < op->operand_count; i++)
        operands |= (uint32_t)((op->operands[i].access & access) != 0) << i;
    return operands;
}

static inline cairn_status cairn_status_of_failure(const cairn_op *op,
                                                   const cairn_failure *failure) {
    return failure ? CAIRN_FAIL(failure->status, "%s: %s", op->name, failure->message) : CAIRN_OK;
}

#endif
