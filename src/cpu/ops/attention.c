/* Shares attention among the thread pool. Forward, a unit of work is a block of one head's queries.
 * Backward, it is the query heads that share a key head, so that one thread owns each key's
 * gradient and adds to it in a fixed order. */
#include "cpu/executor.h"
#include "cpu/ops/decoding.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

typedef struct config {
    int64_t units, tasks;
    size_t scratch;
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    char *workspace;
    cairn_random_key key;
} job;

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static int64_t query_blocks(const cairn_op *op) {
    return cairn_ceil_div(cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape[2], CAIRN_QUERY_BLOCK);
}

static size_t prepare(const cairn_op *op, void *launch) {
    if (cairn_is_decoding(op))
        return cairn_decoding_workspace(op);
    const int64_t *query = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape;
    const int64_t *value = cairn_op_tensor(op, CAIRN_ATTENTION_VALUE)->shape;
    config *chosen = launch;
    bool forward = op->opcode == CAIRN_OP_ATTENTION;
    chosen->units = query[0] * (forward ? query[1] * query_blocks(op) : value[1]);
    double cost = (double)(query[0] * query[1]) * (double)(query[2] + 8) * (double)value[2] *
                  (double)(query[3] + value[3] + 64) * (forward ? 0.4 : 1.0) / cairn_cpu_isa->lanes;
    chosen->tasks = cairn_min(cairn_thread_pool_task_count(chosen->units, cost), chosen->units);
    chosen->scratch = cairn_cpu_isa->attention->scratch_size(op);
    return chosen->scratch * (size_t)cairn_thread_pool_workers(chosen->tasks);
}

static void run_task(void *context, int64_t task, int worker) {
    const job *shared = context;
    const cairn_op *op = shared->op;
    const cairn_attention_kernels *kernels = cairn_cpu_isa->attention;
    char *scratch = shared->workspace + (size_t)worker * shared->config->scratch;
    int64_t heads = cairn_op_tensor(op, CAIRN_ATTENTION_QUERY)->shape[1];
    int64_t groups = cairn_op_tensor(op, CAIRN_ATTENTION_KEY)->shape[1];
    int64_t blocks = query_blocks(op);
    int64_t end = cairn_task_start(shared->config->units, task + 1, shared->config->tasks);
    int64_t unit = cairn_task_start(shared->config->units, task, shared->config->tasks);
    for (int64_t count = 1; unit < end; unit += count) {
        if (op->opcode != CAIRN_OP_ATTENTION) {
            kernels->backward(op, shared->key, unit / groups, unit % groups, scratch);
            continue;
        }
        count = cairn_min(cairn_min(end - unit, blocks - unit % blocks), CAIRN_MOST_QUERY_BLOCKS);
        kernels->forward(op, shared->key, unit / blocks / heads, unit / blocks % heads,
                         unit % blocks * CAIRN_QUERY_BLOCK, count, scratch);
    }
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    job shared = {op, launch, workspace, op->random};
    if (cairn_op_has(op, CAIRN_ATTENTION_RANDOM_KEY)) {
        const cairn_tensor *saved = cairn_op_tensor(op, CAIRN_ATTENTION_RANDOM_KEY);
        uint64_t *words = (uint64_t *)cairn_view_data(saved);
        if (op->opcode == CAIRN_OP_ATTENTION) {
            words[0] = op->random.seed;
            words[saved->strides[0]] = op->random.offset;
        }
        shared.key = (cairn_random_key){words[0], words[saved->strides[0]]};
    }
    if (cairn_is_decoding(op))
        cairn_decode(op, workspace);
    else
        cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
    return CAIRN_OK;
}

const cairn_executor cairn_attention_executor = {
    .launch_size = launch_size, .prepare = prepare, .run = run};
