/* Shares attention among the thread pool. Forward, a unit of work is a block of one head's queries.
 * Backward, it is the query heads that share a key head, so that one thread owns each key's
 * gradient and adds to it in a fixed order.
 *
 * Where one key head is too large for the RAM budget, the backward op is divided in two. Each part
 * computes the scores for itself, and has the blocks of its own gradients as units.
 *
 * Where there are too few units for the threads, attention_parts.c runs the op instead. */
#include <string.h>

#include "cpu/executor.h"
#include "cpu/ops/attention_parts.h"
#include "cpu/ops/decoding.h"
#include "cpu/simd/attention/kernels.h"
#include "cpu/thread_pool.h"

typedef enum pass { FORWARD, BACKWARD, TO_QUERIES, TO_KEYS } pass;

/* A split adds to float32 sums, and then writes its outputs from those. */
enum { ADDING, FINISHING };

typedef struct config {
    pass pass;
    int64_t units, tasks;
    size_t scratch;   /* for each worker */
    size_t sums_size; /* of a split */
    cairn_attention_parts parts;
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    char *workspace;
    cairn_random_key key;
    float *sums; /* NULL unless it is split or divided */
    cairn_split_range range;
} job;

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static const int64_t *query_shape(const cairn_op *op) {
    return cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
}

static const int64_t *value_shape(const cairn_op *op) {
    return cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->shape;
}

static int64_t query_blocks(const cairn_op *op) {
    return cairn_ceil_div(query_shape(op)[2], CAIRN_QUERY_BLOCK);
}

static int64_t key_blocks(const cairn_op *op) {
    return cairn_ceil_div(value_shape(op)[2], CAIRN_KEY_BLOCK);
}

/* The sums of a block of queries. */
static int64_t block_floats(const cairn_op *op, pass which) {
    const int64_t *query = query_shape(op);
    return which == FORWARD ? cairn_carried_floats(op)
                            : cairn_min(query[2], CAIRN_QUERY_BLOCK) * query[3];
}

static pass pass_of(const cairn_op *op) {
    if (op->opcode == CAIRN_OP_ATTENTION)
        return FORWARD;
    if (!cairn_op_has(op, CAIRN_ATTENTION_GRAD_QUERY))
        return TO_KEYS;
    return cairn_op_has(op, CAIRN_ATTENTION_GRAD_KEY) ? BACKWARD : TO_QUERIES;
}

static bool is_divided(const config *chosen) {
    return chosen->pass == TO_QUERIES || chosen->pass == TO_KEYS;
}

static size_t scratch_size(const config *chosen) {
    return chosen->scratch * (size_t)cairn_thread_pool_workers(chosen->tasks);
}

static size_t prepare(const cairn_op *op, void *launch) {
    if (cairn_is_decoding(op))
        return cairn_decoding_workspace(op);
    const int64_t *query = query_shape(op);
    const int64_t *value = value_shape(op);
    config *chosen = launch;
    const pass which = chosen->pass = pass_of(op);
    chosen->units = which == TO_KEYS    ? key_blocks(op)
                    : which == BACKWARD ? query[0] * value[1]
                                        : query[0] * query[1] * query_blocks(op);
    double cost = (double)(query[0] * query[1]) * (double)(query[2] + 8) * (double)value[2] *
                  (double)(query[3] + value[3] + 64) * (which == FORWARD ? 0.4 : 1.0) /
                  cairn_cpu_isa->lanes;
    chosen->tasks = cairn_min(cairn_thread_pool_task_count(chosen->units, cost), chosen->units);
    chosen->scratch = cairn_cpu_isa->attention->scratch_size(op, which == BACKWARD);
    const int64_t floats = which == TO_KEYS ? value[2] * (query[3] + value[3])
                                            : chosen->units * block_floats(op, which);
    chosen->sums_size = (size_t)cairn_round_up(floats * (int64_t)sizeof(float), CAIRN_CACHE_LINE);
    chosen->parts = is_divided(chosen) ? (cairn_attention_parts){0}
                                       : cairn_plan_attention_parts(op, chosen->units, cost);
    if (chosen->parts.tasks > 0)
        return chosen->parts.scratch * (size_t)cairn_thread_pool_workers(chosen->parts.tasks);
    return scratch_size(chosen) + (is_divided(chosen) ? chosen->sums_size : 0);
}

/* Blocks of queries are counted through the heads and the batch. */
static cairn_query_index first_query_of(const cairn_op *op, int64_t block) {
    const int64_t blocks = query_blocks(op);
    const int64_t heads = query_shape(op)[1];
    return (cairn_query_index){block / blocks / heads, block / blocks % heads,
                               block % blocks * CAIRN_QUERY_BLOCK};
}

/* Finishing takes no keys. */
static cairn_key_range keys_of(const job *shared) {
    const int64_t keys = value_shape(shared->op)[2];
    const cairn_split_range range = shared->range;
    if (range.sweep == FINISHING)
        return (cairn_key_range){keys, keys};
    return (cairn_key_range){range.first * CAIRN_KEY_BLOCK,
                             cairn_min((range.first + range.count) * CAIRN_KEY_BLOCK, keys)};
}

static void sum_into_queries(const job *shared, int64_t block, void *scratch) {
    const cairn_attention_kernels *kernels = cairn_cpu_isa->attention;
    const cairn_op *op = shared->op;
    const cairn_query_index first = first_query_of(op, block);
    const int64_t floats = block_floats(op, TO_QUERIES);
    float *sums = shared->sums + block * floats;
    if (shared->range.sweep == FINISHING) {
        kernels->store_gradient(op, CAIRN_ATTENTION_GRAD_QUERY, first,
                                cairn_min(query_shape(op)[2] - first.query, CAIRN_QUERY_BLOCK),
                                sums);
        return;
    }
    if (shared->range.first == 0)
        memset(sums, 0, (size_t)floats * sizeof(float));
    kernels->add_gradients(op, shared->key, first, keys_of(shared),
                           (cairn_gradient_sums){.queries = sums}, scratch);
}

/* The op has one key head, and the range counts blocks of queries. */
static void sum_into_keys(const job *shared, int64_t block, void *scratch) {
    const cairn_attention_kernels *kernels = cairn_cpu_isa->attention;
    const cairn_op *op = shared->op;
    const int64_t all = value_shape(op)[2];
    const int64_t left = block * CAIRN_KEY_BLOCK;
    const int64_t rows = cairn_min(all - left, CAIRN_KEY_BLOCK);
    const int operands[] = {CAIRN_ATTENTION_GRAD_KEY, CAIRN_ATTENTION_GRAD_VALUE};
    const int64_t widths[] = {query_shape(op)[3], value_shape(op)[3]};
    float *const sums[] = {shared->sums + left * widths[0],
                           shared->sums + all * widths[0] + left * widths[1]};
    const cairn_split_range range = shared->range;
    for (int i = 0; i < CAIRN_LENGTH(sums); i++) {
        if (range.sweep == FINISHING)
            kernels->store_gradient(op, operands[i], (cairn_query_index){0, 0, left}, rows,
                                    sums[i]);
        else if (range.first == 0)
            memset(sums[i], 0, (size_t)(rows * widths[i]) * sizeof(float));
    }
    for (int64_t i = range.first; range.sweep == ADDING && i < range.first + range.count; i++)
        kernels->add_gradients(op, shared->key, first_query_of(op, i),
                               (cairn_key_range){left, left + rows},
                               (cairn_gradient_sums){NULL, sums[0], sums[1]}, scratch);
}

static void run_task(void *context, int64_t task, int worker) {
    const job *shared = context;
    const cairn_op *op = shared->op;
    const config *chosen = shared->config;
    const cairn_attention_kernels *kernels = cairn_cpu_isa->attention;
    char *scratch = shared->workspace + (size_t)worker * chosen->scratch;
    int64_t groups = value_shape(op)[1];
    int64_t blocks = query_blocks(op);
    int64_t end = cairn_task_start(chosen->units, task + 1, chosen->tasks);
    int64_t unit = cairn_task_start(chosen->units, task, chosen->tasks);
    for (int64_t count = 1; unit < end; unit += count) {
        if (chosen->pass == BACKWARD) {
            kernels->backward(op, shared->key, unit / groups, unit % groups, scratch);
        } else if (chosen->pass == FORWARD) {
            count =
                cairn_min(cairn_min(end - unit, blocks - unit % blocks), CAIRN_MOST_QUERY_BLOCKS);
            kernels->forward(op, shared->key, first_query_of(op, unit), count * CAIRN_QUERY_BLOCK,
                             keys_of(shared),
                             shared->sums ? shared->sums + unit * cairn_carried_floats(op) : NULL,
                             scratch);
        } else {
            (chosen->pass == TO_KEYS ? sum_into_keys : sum_into_queries)(shared, unit, scratch);
        }
    }
}

/* Forward saves its key, and backward takes that one. */
static cairn_random_key exchange_key(const cairn_op *op) {
    if (!cairn_op_has(op, CAIRN_ATTENTION_RANDOM_KEY))
        return op->random;
    const cairn_tensor *saved = cairn_op_tensor(op, CAIRN_ATTENTION_RANDOM_KEY);
    uint64_t *words = (uint64_t *)cairn_view_data(saved);
    if (op->opcode == CAIRN_OP_ATTENTION) {
        words[0] = op->random.seed;
        words[saved->strides[0]] = op->random.offset;
    }
    return (cairn_random_key){words[0], words[saved->strides[0]]};
}

static void run_job(job shared) {
    cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    const config *chosen = launch;
    job all = {op, chosen, workspace, exchange_key(op), NULL, {ADDING, 0, key_blocks(op)}};
    if (cairn_is_decoding(op)) {
        cairn_decode(op, workspace);
        return CAIRN_OK;
    }
    if (chosen->parts.tasks > 0) {
        cairn_run_attention_parts(op, &chosen->parts, all.key, workspace);
        return CAIRN_OK;
    }
    if (is_divided(chosen)) {
        all.sums = workspace;
        all.workspace += chosen->sums_size;
        if (chosen->pass == TO_KEYS)
            all.range.count = query_shape(op)[1] * query_blocks(op);
        run_job(all);
        all.range.sweep = FINISHING;
    }
    run_job(all);
    return CAIRN_OK;
}

/* A decoding op's few queries share register tiles, so they stay together. */
static void fix_order(cairn_op *op, cairn_iteration_space *space) {
    enum { QUERIES = 2 };
    if (cairn_is_decoding(op))
        space->axes[QUERIES].kind = CAIRN_AXIS_WHOLE;
    else
        op->attention.is_blocked = true;
}

static int divide(const cairn_op *op, uint32_t left_out[CAIRN_MAX_PARTS]) {
    if (pass_of(op) != BACKWARD || value_shape(op)[0] * value_shape(op)[1] != 1)
        return 0;
    int count = 0;
    if (query_blocks(op) > 0)
        left_out[count++] = 1U << CAIRN_ATTENTION_GRAD_KEY | 1U << CAIRN_ATTENTION_GRAD_VALUE;
    if (key_blocks(op) > 0)
        left_out[count++] = 1U << CAIRN_ATTENTION_GRAD_QUERY;
    return count;
}

static void plan_split(const cairn_job *whole, cairn_split *out) {
    const cairn_op *op = &whole->op;
    const config *chosen = whole->launch;
    if (cairn_is_decoding(op)) {
        cairn_plan_decoding_split(op, out);
        return;
    }
    *out = (cairn_split){.unit = chosen->pass == TO_KEYS ? 1 : CAIRN_KEY_BLOCK,
                         .partials = chosen->sums_size,
                         .workspace = scratch_size(chosen),
                         .helps_one_unit = true,
                         .sweep_count = 2,
                         .sweeps = {[ADDING] = {cairn_operands_with(op, CAIRN_READ), false},
                                    [FINISHING] = {cairn_operands_with(op, CAIRN_WRITE), true}}};
}

static cairn_status run_split(const cairn_job *whole, cairn_split_range range, void *partials,
                              void *workspace) {
    const cairn_op *op = &whole->op;
    const bool is_forward = op->opcode == CAIRN_OP_ATTENTION;
    cairn_split split;
    plan_split(whole, &split);
    /* The saved key is an output of forward, and an input of backward. */
    const bool holds_key = is_forward == (range.sweep == split.sweep_count - 1);
    const cairn_random_key key = holds_key ? exchange_key(op) : op->random;
    if (cairn_is_decoding(op))
        cairn_run_decoding_split(op, range, partials);
    else
        run_job((job){op, whole->launch, workspace, key, partials, range});
    return CAIRN_OK;
}

const cairn_executor cairn_attention_executor = {.launch_size = launch_size,
                                                 .prepare = prepare,
                                                 .run = run,
                                                 .fix_order = fix_order,
                                                 .divide = divide,
                                                 .plan_split = plan_split,
                                                 .run_split = run_split};
