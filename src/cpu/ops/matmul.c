/* Shares a batch of products among the team. The work is cut only where a path's order of summing
 * allows, so the cuts never change a bit. */
#include <inttypes.h>
#include <string.h>

#include "cpu/axes.h"
#include "cpu/interpreter/interpreter.h"
#include "cpu/ops/matmul.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"

enum {
    /* Blocks are cut at multiples of these, which whole register tiles fill on every CPU. */
    ROW_UNIT = 12,
    COLUMN_UNIT = 32,
    DOT_COLUMN_UNIT = 48,
    /* A block starts its streams through b afresh, and short ones never reach full speed. */
    LEAST_DOT_BYTES = 384 << 10,
    /* Shorter pieces of b's rows stream badly. Below it, threads take whole rows, in slabs. */
    LEAST_AXPY_COLUMNS = 4096,
    MOST_SLAB_SUMS = 1 << 20,
    /* A packed block packs its own part of a and b, so it should be at least this large. */
    LEAST_PACKED_ROWS = 192,
    LEAST_PACKED_COLUMNS = 128,
    /* A shorter packed product loses more by moving its matrices between cores than it gains. */
    LEAST_SHARED_PACKED_NS = 60000
};

typedef struct plan {
    cairn_gemm_path path;
    bool swapped; /* the transposed product is the one worked out */
    int64_t batch, row_blocks, column_blocks, block_rows, block_columns, tasks;
    int64_t slabs;              /* 1 unless the depth is cut too */
    size_t scratch, slab_bytes; /* for each worker, and for all the slabs' sums before those */
} plan;

typedef struct job {
    const cairn_op *op;
    const plan *plan;
    char *workspace;
    const cairn_job *epilogue;
    _Atomic(const cairn_failure *) failure;
} job;

/* Where the part of the product that one thread has in hand starts. */
typedef struct corner {
    job *shared;
    int64_t top, left;
} corner;

static void run_epilogue(void *context, int64_t top, int64_t left, int64_t rows, int64_t columns) {
    const corner *part = context;
    job *shared = part->shared;
    const int64_t starts[] = {part->top + top, part->left + left};
    const int64_t sizes[] = {rows, columns};
    bool swapped = shared->plan->swapped;
    const cairn_failure *failure =
        cairn_kernel_run_block(&shared->epilogue->op, shared->epilogue->launch, starts[swapped],
                               starts[!swapped], sizes[swapped], sizes[!swapped]);
    if (failure)
        atomic_store(&shared->failure, failure);
}

static cairn_matrix matrix_of(const cairn_op *op, int operand, int64_t item) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return cairn_matrix_in(view, out->rank, cairn_batch_offset(view, out, out->rank - 2, item));
}

static cairn_gemm product_of(const cairn_op *op, int64_t item, bool swapped) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    const cairn_tensor *a = cairn_op_tensor(op, CAIRN_MATMUL_A);
    cairn_gemm product = {.rows = out->shape[out->rank - 2],
                          .columns = out->shape[out->rank - 1],
                          .depth = a->shape[a->rank - 1],
                          .a = matrix_of(op, CAIRN_MATMUL_A, item),
                          .b = matrix_of(op, CAIRN_MATMUL_B, item),
                          .out = matrix_of(op, CAIRN_MATMUL_OUT, item),
                          .bias = matrix_of(op, CAIRN_MATMUL_BIAS, item),
                          .alpha = op->matmul.alpha,
                          .beta = cairn_op_has(op, CAIRN_MATMUL_BIAS) ? op->matmul.beta : 0};
    return swapped ? cairn_gemm_transposed(&product) : product;
}

/* Vectors run along the output's columns, so few columns or a column-major output waste them. */
static bool should_swap(const cairn_gemm *product) {
    if (product->columns < cairn_min(product->rows, cairn_cpu_isa->lanes / 2 + 1))
        return true;
    return product->out.row_stride == 1 && cairn_abs(product->out.column_stride) > 1 &&
           product->rows >= COLUMN_UNIT && product->columns >= COLUMN_UNIT;
}

static void cut(int64_t length, int64_t pieces, int64_t unit, int64_t *size, int64_t *count) {
    *size = cairn_round_up(cairn_ceil_div(length, cairn_max(pieces, 1)), unit);
    *count = cairn_ceil_div(length, *size);
}

/* Aims for `wanted` blocks, but makes none smaller than pays unless threads would stand idle. */
static void cut_blocks(plan *chosen, const cairn_gemm *product, int64_t wanted,
                       bool may_cut_depth) {
    int64_t threads = cairn_min(wanted, cairn_ceil_div(cairn_thread_pool_size(), chosen->batch));
    int64_t across = 1;
    int64_t down = 1;
    if (chosen->path == CAIRN_PATH_DOT) {
        int64_t bytes = product->columns * product->depth * cairn_dtype_bytes(product->b.dtype);
        across = cairn_clamp(bytes / LEAST_DOT_BYTES, threads, wanted);
    } else if (chosen->path == CAIRN_PATH_AXPY) {
        int64_t slabs = cairn_ceil_div(product->depth, CAIRN_SLAB_K_BLOCK);
        across = cairn_min(product->columns / LEAST_AXPY_COLUMNS, wanted);
        if (may_cut_depth && across < threads && chosen->batch == 1 && slabs > 1 &&
            slabs * product->rows * product->columns <= MOST_SLAB_SUMS)
            chosen->slabs = slabs;
        across = cairn_max(across, cairn_ceil_div(threads, chosen->slabs));
    } else {
        /* Threads that have rows of their own share no line of the output, and meet the rows that
         * they had in the op before. */
        down = cairn_clamp(product->rows / LEAST_PACKED_ROWS, 1, threads);
        across =
            cairn_clamp(product->columns / (2 * (int64_t)LEAST_PACKED_COLUMNS), 1, wanted / down);
        down *= cairn_clamp(product->rows / down / (2 * (int64_t)LEAST_PACKED_ROWS), 1,
                            wanted / (across * down));
        while (across * down % threads != 0 && across * down < 4 * threads) {
            bool taller = product->rows / down * LEAST_PACKED_COLUMNS >
                          product->columns / across * LEAST_PACKED_ROWS;
            *(taller ? &down : &across) += 1;
        }
    }
    if (chosen->path != CAIRN_PATH_PACKED && across > threads)
        across -= across % threads;
    cut(product->rows, down, ROW_UNIT, &chosen->block_rows, &chosen->row_blocks);
    cut(product->columns, across, chosen->path == CAIRN_PATH_DOT ? DOT_COLUMN_UNIT : COLUMN_UNIT,
        &chosen->block_columns, &chosen->column_blocks);
}

static int64_t block_count(const plan *chosen) {
    return chosen->batch * chosen->slabs * chosen->row_blocks * chosen->column_blocks;
}

static int64_t slab_pitch(const plan *chosen) {
    return chosen->block_columns * chosen->column_blocks;
}

static cairn_gemm choose_order(const cairn_op *op, plan *chosen) {
    cairn_gemm product = product_of(op, 0, false);
    chosen->swapped = op->matmul.path ? op->matmul.is_swapped : should_swap(&product);
    if (chosen->swapped)
        product = product_of(op, 0, true);
    chosen->path = op->matmul.path
                       ? (cairn_gemm_path)(op->matmul.path - 1)
                       : cairn_cpu_isa->matmul->choose_path(&product, op->matmul.fixed_order);
    return product;
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(plan);
}

static size_t prepare(const cairn_op *op, void *launch) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    plan *chosen = launch;
    *chosen = (plan){.batch = cairn_shape_count(out->rank - 2, out->shape), .slabs = 1};
    if (cairn_view_count(out) == 0)
        return 0;
    cairn_gemm product = choose_order(op, chosen);
    /* Reading b from memory costs about as much as eight rows' arithmetic. */
    double cost = (double)chosen->batch * (double)(product.rows + 8) * (double)product.columns *
                  (double)(product.depth + 8) * 0.35 / cairn_cpu_isa->lanes;
    bool is_shared = chosen->path != CAIRN_PATH_PACKED || cost >= LEAST_SHARED_PACKED_NS;
    int64_t tasks = is_shared ? cairn_thread_pool_task_count(INT64_MAX, cost) : 1;
    cut_blocks(chosen, &product, cairn_ceil_div(tasks, chosen->batch),
               cairn_op_is(op, CAIRN_IS_GEMM));
    int64_t blocks = block_count(chosen);
    chosen->tasks = chosen->batch * chosen->slabs == 1 ? blocks : cairn_min(blocks, tasks);
    if (chosen->slabs > 1)
        chosen->slab_bytes =
            (size_t)(chosen->slabs * product.rows * slab_pitch(chosen)) * sizeof(float);
    chosen->scratch = cairn_cpu_isa->matmul->scratch_size(
        chosen->path, cairn_min(chosen->block_rows, product.rows),
        cairn_min(chosen->block_columns, product.columns), product.depth);
    return chosen->slab_bytes + chosen->scratch * (size_t)cairn_thread_pool_workers(chosen->tasks);
}

/* One slab's plain sums, in the workspace. */
static cairn_gemm slab_of(const job *shared, int64_t slab) {
    cairn_gemm product = product_of(shared->op, 0, shared->plan->swapped);
    cairn_matrix sums = {shared->workspace, CAIRN_FLOAT32, slab_pitch(shared->plan), 1};
    int64_t k = slab * CAIRN_SLAB_K_BLOCK;
    product.depth = cairn_min(CAIRN_SLAB_K_BLOCK, product.depth - k);
    product.a = cairn_matrix_from(product.a, 0, k);
    product.b = cairn_matrix_from(product.b, k, 0);
    product.out = cairn_matrix_from(sums, slab * product.rows, 0);
    product.beta = 0;
    product.alpha = 1;
    return product;
}

static void run_task(void *context, int64_t task, int worker) {
    job *shared = context;
    const plan *chosen = shared->plan;
    int64_t per_item = chosen->row_blocks * chosen->column_blocks;
    int64_t end = cairn_task_start(block_count(chosen), task + 1, chosen->tasks);
    for (int64_t block = cairn_task_start(block_count(chosen), task, chosen->tasks); block < end;
         block++) {
        cairn_gemm product = chosen->slabs > 1
                                 ? slab_of(shared, block / per_item)
                                 : product_of(shared->op, block / per_item, chosen->swapped);
        int64_t top = block % per_item / chosen->column_blocks * chosen->block_rows;
        int64_t left = block % chosen->column_blocks * chosen->block_columns;
        product.rows = cairn_min(chosen->block_rows, product.rows - top);
        product.columns = cairn_min(chosen->block_columns, product.columns - left);
        product.a = cairn_matrix_from(product.a, top, 0);
        product.b = cairn_matrix_from(product.b, 0, left);
        product.out = cairn_matrix_from(product.out, top, left);
        product.bias = cairn_matrix_from(product.bias, top, left);
        product.written = shared->epilogue && chosen->slabs == 1 ? run_epilogue : NULL;
        product.context = &(corner){shared, top, left};
        cairn_cpu_isa->matmul->multiply(chosen->path, &product,
                                        shared->workspace + chosen->slab_bytes +
                                            (size_t)worker * chosen->scratch);
    }
}

cairn_status cairn_run_matmul(const cairn_op *op, const void *launch, void *workspace,
                              const cairn_job *epilogue) {
    job shared = {op, launch, workspace, epilogue, NULL};
    cairn_thread_pool_run(shared.plan->tasks, run_task, &shared);
    if (shared.plan->slabs > 1) {
        cairn_gemm product = product_of(op, 0, shared.plan->swapped);
        product.written = epilogue ? run_epilogue : NULL;
        product.context = &(corner){&shared, 0, 0};
        cairn_cpu_isa->matmul->join_slabs(&product, workspace, slab_pitch(shared.plan));
    }
    return cairn_status_of_failure(op, atomic_load(&shared.failure));
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    return cairn_run_matmul(op, launch, workspace, NULL);
}

/* The axpy path has only a few rows, which stay together. */
static void fix_order(cairn_op *op, cairn_iteration_space *space) {
    plan chosen;
    choose_order(op, &chosen);
    op->matmul.path = (int)chosen.path + 1;
    op->matmul.is_swapped = chosen.swapped;
    if (chosen.path == CAIRN_PATH_AXPY)
        space->axes[space->rank - (chosen.swapped ? 2 : 3)].kind = CAIRN_AXIS_WHOLE;
}

/* Split-K has two sweeps: one adds up blocks of K in float32, and one scales the sums, adds the
 * bias and writes the output. */
enum { ADDING, FINISHING, SUMS_PITCH_UNIT = 16 };

static int64_t k_block(const cairn_op *op) {
    static const int64_t blocks[] = {[CAIRN_PATH_PACKED] = CAIRN_PACKED_K_BLOCK,
                                     [CAIRN_PATH_AXPY] = CAIRN_SLAB_K_BLOCK,
                                     [CAIRN_PATH_DOT] = CAIRN_DOT_K_BLOCK};
    return blocks[op->matmul.path - 1];
}

static void narrow(cairn_operand *operand, int axis, int64_t start, int64_t end) {
    operand->tensor.offset += start * operand->tensor.strides[axis];
    operand->tensor.shape[axis] = end - start;
}

/* The op that adds one block of K to the sums, which lie in rows of the product as it is computed.
 */
static cairn_op block_of(const cairn_op *op, int64_t block, cairn_buffer *sums,
                         cairn_operand operands[CAIRN_MATMUL_OPERANDS]) {
    cairn_op part = *op;
    cairn_gemm product = product_of(op, 0, op->matmul.is_swapped);
    int64_t start = block * k_block(op);
    int64_t end = cairn_min(start + k_block(op), product.depth);
    part.operands = memcpy(operands, op->operands, CAIRN_MATMUL_OPERANDS * sizeof *operands);
    narrow(&operands[CAIRN_MATMUL_A], operands[CAIRN_MATMUL_A].tensor.rank - 1, start, end);
    narrow(&operands[CAIRN_MATMUL_B], operands[CAIRN_MATMUL_B].tensor.rank - 2, start, end);
    cairn_tensor *out = &operands[CAIRN_MATMUL_OUT].tensor;
    out->buffer = sums;
    out->dtype = CAIRN_FLOAT32;
    out->offset = 0;
    out->strides[out->rank - (op->matmul.is_swapped ? 1 : 2)] =
        cairn_round_up(product.columns, SUMS_PITCH_UNIT);
    out->strides[out->rank - (op->matmul.is_swapped ? 2 : 1)] = 1;
    operands[CAIRN_MATMUL_BIAS] = (cairn_operand){*out, CAIRN_READ};
    part.matmul.alpha = 1;
    part.matmul.beta = block > 0 ? 1 : 0;
    return part;
}

/* A batch is not split: it is cut into single matrices first. */
static void plan_split(const cairn_job *whole, cairn_split *out) {
    const cairn_op *op = &whole->op;
    cairn_gemm product = product_of(op, 0, op->matmul.is_swapped);
    bool is_batch = ((const plan *)whole->launch)->batch != 1;
    *out = (cairn_split){
        .unit = is_batch ? product.depth : k_block(op),
        .partials = (size_t)(product.rows * cairn_round_up(product.columns, SUMS_PITCH_UNIT)) *
                    sizeof(float),
        .sweep_count = 2,
        .sweeps = {[ADDING] = {1U << CAIRN_MATMUL_A | 1U << CAIRN_MATMUL_B, false},
                   [FINISHING] = {1U << CAIRN_MATMUL_OUT | 1U << CAIRN_MATMUL_BIAS, true}}};
    const int64_t first_and_last[] = {0, (product.depth - 1) / k_block(op)};
    for (int i = 0; i < 2; i++) {
        cairn_operand operands[CAIRN_MATMUL_OPERANDS];
        cairn_op part = block_of(op, first_and_last[i], NULL, operands);
        plan chosen;
        out->workspace =
            (size_t)cairn_max((int64_t)out->workspace, (int64_t)prepare(&part, &chosen));
    }
}

static cairn_status run_split(const cairn_job *whole, cairn_split_range range, void *partials,
                              void *workspace) {
    if (range.sweep == FINISHING) {
        cairn_gemm product = product_of(&whole->op, 0, whole->op.matmul.is_swapped);
        product.depth = 1; /* the sums are one slab */
        cairn_cpu_isa->matmul->join_slabs(&product, partials,
                                          cairn_round_up(product.columns, SUMS_PITCH_UNIT));
        return CAIRN_OK;
    }
    cairn_buffer sums = {.data = partials};
    for (int64_t block = range.first; block < range.first + range.count; block++) {
        cairn_operand operands[CAIRN_MATMUL_OPERANDS];
        cairn_op part = block_of(&whole->op, block, &sums, operands);
        plan chosen;
        prepare(&part, &chosen);
        CAIRN_TRY(run(&part, &chosen, workspace));
    }
    return CAIRN_OK;
}

const cairn_executor cairn_matmul_executor = {.launch_size = launch_size,
                                              .prepare = prepare,
                                              .run = run,
                                              .fix_order = fix_order,
                                              .plan_split = plan_split,
                                              .run_split = run_split};

/* A group's product is planned when it runs and its size is known. It takes no slabs, so that its
 * workspace has a small bound: what any path needs for all of the product, either way round. */
static size_t prepare_group(const cairn_op *op, void *launch) {
    (void)launch;
    cairn_gemm whole = product_of(op, 0, false);
    int64_t most = 0;
    for (int i = 0; i < 2 * CAIRN_PATH_COUNT; i++)
        most = cairn_max(most, (int64_t)cairn_cpu_isa->matmul->scratch_size(
                                   (cairn_gemm_path)(i / 2), i % 2 ? whole.columns : whole.rows,
                                   i % 2 ? whole.rows : whole.columns, whole.depth));
    return (size_t)(most * cairn_thread_pool_size());
}

static cairn_status run_group(const cairn_op *op, const void *launch, void *workspace) {
    (void)launch;
    const int64_t *bounds =
        (const int64_t *)cairn_view_data(cairn_op_tensor(op, CAIRN_GROUP_BOUNDS));
    bool in_depth = op->matmul.bounds_k;
    int64_t length = cairn_op_tensor(op, CAIRN_MATMUL_A)->shape[in_depth];
    if (bounds[0] < 0 || bounds[0] > bounds[1] || bounds[1] > length)
        return CAIRN_FAIL(CAIRN_OUT_OF_RANGE,
                          "%s: a group from %" PRId64 " to %" PRId64
                          " is out of bounds for an axis of size %" PRId64,
                          op->name, bounds[0], bounds[1], length);
    cairn_operand operands[CAIRN_GROUP_OPERANDS];
    memcpy(operands, op->operands, sizeof operands);
    narrow(&operands[CAIRN_MATMUL_A], in_depth, bounds[0], bounds[1]);
    narrow(&operands[in_depth ? CAIRN_MATMUL_B : CAIRN_MATMUL_OUT], 0, bounds[0], bounds[1]);
    cairn_op group = *op;
    group.operands = operands;
    plan chosen;
    prepare(&group, &chosen);
    return run(&group, &chosen, workspace);
}

const cairn_executor cairn_group_matmul_executor = {
    .launch_size = launch_size, .prepare = prepare_group, .run = run_group};
