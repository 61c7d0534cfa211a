/* Forward, a task takes some queries of a block. Backward, it writes the gradient of either a block
 * of queries or a range of keys. Both kinds compute their own scores, which is seven products where
 * a whole head takes five. */
#include "cpu/ops/attention_parts.h"

#include <string.h>

#include "cpu/thread_pool.h"
#include "memory/pager/pager.h"

/* A forward task packs its keys and values, which costs as much as so many more queries. */
enum { PACKING_QUERIES = 12 };

typedef struct job {
    const cairn_op *op;
    const cairn_attention_parts *parts;
    cairn_random_key key;
    char *workspace;
} job;

static const int64_t *shape_of(const cairn_op *op, int operand) {
    return cairn_op_tensor(op, operand)->shape;
}

/* How many parts of this length all the operand's heads have. */
static int64_t part_count(const cairn_op *op, int operand, int64_t length) {
    const int64_t *shape = shape_of(op, operand);
    return shape[0] * shape[1] * cairn_ceil_div(shape[2], length);
}

static cairn_query_index part_start(const cairn_op *op, int operand, int64_t length, int64_t part) {
    const int64_t *shape = shape_of(op, operand);
    const int64_t each = cairn_ceil_div(shape[2], length);
    return (cairn_query_index){part / each / shape[1], part / each % shape[1],
                               part % each * length};
}

/* A backward task's scratch starts with its sums. */
static size_t sums_size(const cairn_op *op, int64_t keys) {
    const int64_t width = shape_of(op, CAIRN_ATTENTION_QUERY)[3];
    const int64_t floats = cairn_max(CAIRN_QUERY_BLOCK * width,
                                     keys * (width + shape_of(op, CAIRN_ATTENTION_VALUE)[3]));
    return (size_t)cairn_round_up(floats * (int64_t)sizeof(float), CAIRN_CACHE_LINE);
}

/* Takes the division of a block that ends soonest. */
static cairn_attention_parts plan_forward(const cairn_op *op, int64_t threads) {
    const int64_t queries = shape_of(op, CAIRN_ATTENTION_QUERY)[2];
    cairn_attention_parts best = {0};
    int64_t soonest = cairn_min(queries, CAIRN_QUERY_BLOCK) + PACKING_QUERIES;
    for (int64_t parts = 2; parts * CAIRN_LEAST_QUERY_PART <= CAIRN_QUERY_BLOCK; parts++) {
        const int64_t length = CAIRN_QUERY_BLOCK / parts;
        const int64_t tasks = part_count(op, CAIRN_ATTENTION_QUERY, length);
        const int64_t time = cairn_ceil_div(tasks, threads) * (length + PACKING_QUERIES);
        if (time < soonest) {
            soonest = time;
            best = (cairn_attention_parts){tasks, length, 0};
        }
    }
    return best;
}

static cairn_attention_parts plan_backward(const cairn_op *op, int64_t threads) {
    int64_t keys = CAIRN_KEY_BLOCK;
    while (keys > CAIRN_LEAST_KEY_PART && part_count(op, CAIRN_ATTENTION_KEY, keys) < 2 * threads)
        keys /= 2;
    return (cairn_attention_parts){part_count(op, CAIRN_ATTENTION_QUERY, CAIRN_QUERY_BLOCK) +
                                       part_count(op, CAIRN_ATTENTION_KEY, keys),
                                   keys, sums_size(op, keys)};
}

/* A RAM budget could not spare the further workers' scratch. */
cairn_attention_parts cairn_plan_attention_parts(const cairn_op *op, int64_t units,
                                                 double nanoseconds) {
    const int64_t threads =
        cairn_thread_pool_workers(cairn_thread_pool_task_count(INT64_MAX, nanoseconds));
    if (units == 0 || 2 * units >= threads || cairn_pager_is_on())
        return (cairn_attention_parts){0};
    cairn_attention_parts parts =
        (op->opcode == CAIRN_OP_ATTENTION ? plan_forward : plan_backward)(op, threads);
    parts.scratch += cairn_cpu_isa->attention->scratch_size(op, false);
    return parts;
}

static void attend(void *context, int64_t task, int worker) {
    const job *shared = context;
    const cairn_op *op = shared->op;
    const int64_t length = shared->parts->length;
    cairn_cpu_isa->attention->forward(
        op, shared->key, part_start(op, CAIRN_ATTENTION_QUERY, length, task), length,
        (cairn_key_range){0, shape_of(op, CAIRN_ATTENTION_KEY)[2]}, NULL,
        shared->workspace + (size_t)worker * shared->parts->scratch);
}

static void write_queries(const job *shared, int64_t block, float *sums, void *scratch) {
    const cairn_attention_kernels *kernels = cairn_cpu_isa->attention;
    const cairn_op *op = shared->op;
    const int64_t *query = shape_of(op, CAIRN_ATTENTION_QUERY);
    const cairn_query_index first = part_start(op, CAIRN_ATTENTION_QUERY, CAIRN_QUERY_BLOCK, block);
    const int64_t rows = cairn_min(query[2] - first.query, CAIRN_QUERY_BLOCK);
    memset(sums, 0, (size_t)(rows * query[3]) * sizeof(float));
    kernels->add_gradients(op, shared->key, first,
                           (cairn_key_range){0, shape_of(op, CAIRN_ATTENTION_KEY)[2]},
                           (cairn_gradient_sums){.queries = sums}, scratch);
    kernels->store_gradient(op, CAIRN_ATTENTION_GRAD_QUERY, first, rows, sums);
}

static void write_keys(const job *shared, int64_t part, float *sums, void *scratch) {
    const cairn_attention_kernels *kernels = cairn_cpu_isa->attention;
    const cairn_op *op = shared->op;
    const int64_t *query = shape_of(op, CAIRN_ATTENTION_QUERY);
    const int64_t *value = shape_of(op, CAIRN_ATTENTION_VALUE);
    const int64_t sharing = query[1] / value[1];
    const cairn_query_index first =
        part_start(op, CAIRN_ATTENTION_KEY, shared->parts->length, part);
    const int64_t rows = cairn_min(value[2] - first.query, shared->parts->length);
    const cairn_gradient_sums own = {NULL, sums, sums + rows * query[3]};
    memset(sums, 0, (size_t)(rows * (query[3] + value[3])) * sizeof(float));
    for (int64_t head = first.head * sharing; head < (first.head + 1) * sharing; head++)
        for (int64_t top = 0; top < query[2]; top += CAIRN_QUERY_BLOCK)
            kernels->add_gradients(op, shared->key, (cairn_query_index){first.batch, head, top},
                                   (cairn_key_range){first.query, first.query + rows}, own,
                                   scratch);
    kernels->store_gradient(op, CAIRN_ATTENTION_GRAD_KEY, first, rows, own.keys);
    kernels->store_gradient(op, CAIRN_ATTENTION_GRAD_VALUE, first, rows, own.values);
}

/* Helpers start from the last task, and under a causal mask the first keys take longest. */
static void differentiate(void *context, int64_t task, int worker) {
    const job *shared = context;
    char *sums = shared->workspace + (size_t)worker * shared->parts->scratch;
    char *scratch = sums + sums_size(shared->op, shared->parts->length);
    if (task < part_count(shared->op, CAIRN_ATTENTION_QUERY, CAIRN_QUERY_BLOCK))
        write_queries(shared, task, (float *)sums, scratch);
    else
        write_keys(shared, shared->parts->tasks - 1 - task, (float *)sums, scratch);
}

void cairn_run_attention_parts(const cairn_op *op, const cairn_attention_parts *parts,
                               cairn_random_key key, void *workspace) {
    cairn_thread_pool_run(parts->tasks, op->opcode == CAIRN_OP_ATTENTION ? attend : differentiate,
                          &(job){op, parts, key, workspace});
}
