/* Shares a batch of GEMMs among the thread pool. K is split only at a path's own block boundaries,
 * so the number of threads never changes a bit. */
#include <string.h>

#include "cpu/axes.h"
#include "cpu/executor.h"
#include "cpu/interpreter/epilogue.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "ir/strides.h"

enum {
    /* Blocks are cut at multiples of these, which whole register tiles fill on every CPU. */
    ROW_UNIT = 12,
    COLUMN_UNIT = 32,
    STREAMED_COLUMN_UNIT = 16,
    DOT_COLUMN_UNIT = 48,
    /* A wider block loses less to one partly filled tile than to an uneven share of the columns. */
    WIDE_DOT_COLUMNS = 192,
    WIDE_DOT_COLUMN_UNIT = 16,
    /* The narrowest blocks that fill the dot path's tiles, for one row and for more. */
    ONE_ROW_COLUMN_UNIT = 8,
    NARROW_DOT_COLUMN_UNIT = 24,
    /* Each block starts new sequential reads of b, and short ones never reach full memory speed. */
    LEAST_DOT_BYTES = 384 << 10,
    /* Shorter parts of b's rows stream badly. Below this, threads take whole rows and split K. */
    LEAST_AXPY_COLUMNS = 4096,
    AXPY_START_COLUMNS = 256, /* starting on a part of each row costs as much as these */
    MOST_PARTIAL_SUMS = 1 << 20,
    /* A packed block packs its own part of a and b, so it should be at least this large. */
    LEAST_PACKED_ROWS = 192,
    LEAST_PACKED_COLUMNS = 128,
    /* Sharing a packed GEMM must save this, which it loses by moving its matrices between cores. */
    LEAST_SAVED_PACKED_NS = 30000,
    /* With a packed weight, a block costs as much as so many more rows, for streaming its part of
     * the weight, and so many more columns, for reading its rows of `a`. */
    WEIGHT_ROWS = 8,
    INPUT_COLUMNS = 4,
    /* Threads differ in speed, and end up about so many percent of a block apart. */
    SLACK_PERCENT = 6,
    MOST_BLOCKS_A_THREAD = 4
};

/* A launch has two: for a plain b, and for a packed one. */
typedef struct config {
    bool b_is_packed;
    cairn_gemm_path path;
    bool streams;    /* few rows by contiguous columns of b, so reading b takes much of the time */
    bool transposed; /* the output's transpose is computed, as b^T a^T */
    int64_t batch, row_blocks, column_blocks, block_rows, block_columns, tasks;
    int64_t k_blocks; /* 1 unless threads split K */
    /* The workspace holds the K blocks' partial sums, and then scratch for each worker. */
    size_t scratch, partial_bytes;
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    char *workspace;
    cairn_epilogue *epilogue;
    bool is_reversed;
} job;

static cairn_matrix matrix_of(const cairn_op *op, int operand, int64_t item) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return cairn_matrix_in(view, out->rank, cairn_batch_offset(view, out, out->rank - 2, item));
}

static cairn_gemm gemm_of(const cairn_op *op, int64_t item, bool transposed) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    const cairn_tensor *a = cairn_op_tensor(op, CAIRN_MATMUL_A);
    cairn_gemm gemm = {.rows = out->shape[out->rank - 2],
                       .columns = out->shape[out->rank - 1],
                       .k_size = a->shape[a->rank - 1],
                       .a = matrix_of(op, CAIRN_MATMUL_A, item),
                       .b = matrix_of(op, CAIRN_MATMUL_B, item),
                       .out = matrix_of(op, CAIRN_MATMUL_OUT, item),
                       .bias = matrix_of(op, CAIRN_MATMUL_BIAS, item),
                       .alpha = op->matmul.alpha,
                       .beta = cairn_op_has(op, CAIRN_MATMUL_BIAS) ? op->matmul.beta : 0};
    return transposed ? cairn_gemm_transposed(&gemm) : gemm;
}

/* Vectors run along the output's columns, so few columns or a column-major output waste them. */
static bool should_transpose(const cairn_gemm *gemm) {
    if (gemm->columns < cairn_min(gemm->rows, cairn_cpu_isa->lanes / 2 + 1))
        return true;
    return gemm->out.row_stride == 1 && cairn_abs(gemm->out.column_stride) > 1 &&
           gemm->rows >= COLUMN_UNIT && gemm->columns >= COLUMN_UNIT;
}

static void cut(int64_t length, int64_t parts, int64_t unit, int64_t *size, int64_t *count) {
    *size = cairn_round_up(cairn_ceil_div(length, cairn_max(parts, 1)), unit);
    *count = cairn_ceil_div(length, *size);
}

/* How many blocks to cut each slab of K into. The least that gives every thread a block may leave
 * most of them idle in the last turn. */
static int64_t axpy_blocks_across(int64_t columns, int64_t k_blocks, int64_t threads) {
    int64_t best = cairn_ceil_div(threads, k_blocks);
    if (cairn_round_up(best * k_blocks, threads) - best * k_blocks <= 1)
        return best;
    int64_t soonest = INT64_MAX;
    for (int64_t across = 1; across <= MOST_BLOCKS_A_THREAD * threads / k_blocks; across++) {
        int64_t width = 0;
        int64_t count = 0;
        cut(columns, across, COLUMN_UNIT, &width, &count);
        int64_t time = cairn_ceil_div(count * k_blocks, threads) * (width + AXPY_START_COLUMNS);
        best = time < soonest ? across : best;
        soonest = cairn_min(time, soonest);
    }
    return best;
}

static int64_t dot_column_unit(const cairn_gemm *gemm, int64_t across, int64_t threads) {
    if (gemm->columns >= across * WIDE_DOT_COLUMNS)
        return WIDE_DOT_COLUMN_UNIT;
    int64_t width = 0;
    int64_t count = 0;
    cut(gemm->columns, across, DOT_COLUMN_UNIT, &width, &count);
    if (count + 1 >= threads)
        return DOT_COLUMN_UNIT;
    return gemm->rows == 1 ? ONE_ROW_COLUMN_UNIT : NARROW_DOT_COLUMN_UNIT;
}

/* Aims for `wanted` blocks, but makes them too small to be efficient only to keep every thread
 * busy. */
static void cut_blocks(config *chosen, const cairn_gemm *gemm, int64_t wanted, bool may_split_k) {
    int64_t threads = cairn_min(wanted, cairn_ceil_div(cairn_thread_pool_size(), chosen->batch));
    int64_t across = 1;
    int64_t down = 1;
    if (chosen->streams) {
        int64_t bytes = gemm->columns * gemm->k_size * cairn_dtype_bytes(gemm->b.dtype);
        across = cairn_clamp(bytes / LEAST_DOT_BYTES, threads, wanted);
    } else if (chosen->path == CAIRN_PATH_AXPY) {
        int64_t k_blocks = cairn_ceil_div(gemm->k_size, CAIRN_AXPY_K_BLOCK);
        across = cairn_min(gemm->columns / LEAST_AXPY_COLUMNS, wanted);
        if (may_split_k && across < threads && chosen->batch == 1 && k_blocks > 1 &&
            k_blocks * gemm->rows * gemm->columns <= MOST_PARTIAL_SUMS)
            chosen->k_blocks = k_blocks;
        across = chosen->k_blocks > 1
                     ? cairn_max(across, axpy_blocks_across(gemm->columns, k_blocks, threads))
                     : cairn_max(across, threads);
    } else {
        /* Dividing by rows is best: threads then share no cache line of the output, and each tends
         * to get the rows that it wrote in the previous op. */
        down = cairn_clamp(gemm->rows / LEAST_PACKED_ROWS, 1, threads);
        across = cairn_clamp(gemm->columns / (2 * (int64_t)LEAST_PACKED_COLUMNS), 1, wanted / down);
        down *= cairn_clamp(gemm->rows / down / (2 * (int64_t)LEAST_PACKED_ROWS), 1,
                            wanted / (across * down));
        while (across * down % threads != 0 && across * down < 4 * threads) {
            bool taller = gemm->rows / down * LEAST_PACKED_COLUMNS >
                          gemm->columns / across * LEAST_PACKED_ROWS;
            *(taller ? &down : &across) += 1;
        }
    }
    if ((chosen->streams || chosen->path == CAIRN_PATH_AXPY) && across > threads)
        across -= across % threads;
    cut(gemm->rows, down, ROW_UNIT, &chosen->block_rows, &chosen->row_blocks);
    int64_t unit = chosen->streams ? STREAMED_COLUMN_UNIT : COLUMN_UNIT;
    if (chosen->path == CAIRN_PATH_DOT)
        unit = dot_column_unit(gemm, across, threads);
    cut(gemm->columns, across, unit, &chosen->block_columns, &chosen->column_blocks);
}

/* No block packs a packed weight again, so any cut between its strips will do. This takes the one
 * that ends soonest. */
static void cut_between_strips(config *chosen, const cairn_gemm *gemm, int64_t wanted) {
    const cairn_microkernel *kernel = cairn_microkernel_for(CAIRN_FACTORS_FLOAT);
    int64_t threads = cairn_min(wanted, cairn_ceil_div(cairn_thread_pool_size(), chosen->batch));
    int64_t most = threads == 1 ? 1 : cairn_min(wanted, MOST_BLOCKS_A_THREAD * threads);
    double soonest = 0;
    for (int64_t blocks = threads; blocks <= most; blocks += threads) {
        for (int64_t down = 1; down <= blocks; down++) {
            if (blocks % down != 0)
                continue;
            config tried = *chosen;
            cut(gemm->rows, down, kernel->tile_rows, &tried.block_rows, &tried.row_blocks);
            cut(gemm->columns, blocks / down, kernel->tile_columns, &tried.block_columns,
                &tried.column_blocks);
            int64_t turns = cairn_ceil_div(tried.row_blocks * tried.column_blocks, threads);
            double time = (double)(cairn_min(tried.block_rows, gemm->rows) + WEIGHT_ROWS) *
                          (double)(cairn_min(tried.block_columns, gemm->columns) + INPUT_COLUMNS) *
                          (double)(100 * turns + SLACK_PERCENT);
            if (soonest == 0 || time < soonest) {
                soonest = time;
                *chosen = tried;
            }
        }
    }
}

static int64_t block_count(const config *chosen) {
    return chosen->batch * chosen->k_blocks * chosen->row_blocks * chosen->column_blocks;
}

static int64_t partial_pitch(const config *chosen) {
    return chosen->block_columns * chosen->column_blocks;
}

static cairn_gemm choose_order(const cairn_op *op, config *chosen) {
    cairn_gemm gemm = gemm_of(op, 0, false);
    chosen->transposed = op->matmul.path ? op->matmul.is_transposed : should_transpose(&gemm);
    if (chosen->transposed)
        gemm = gemm_of(op, 0, true);
    chosen->path = op->matmul.path
                       ? (cairn_gemm_path)(op->matmul.path - 1)
                       : cairn_cpu_isa->gemm->choose_path(&gemm, op->matmul.fixed_order);
    chosen->streams = chosen->path != CAIRN_PATH_AXPY && gemm.b.row_stride == 1 &&
                      gemm.rows <= CAIRN_MOST_UNPACKED_ROWS;
    return gemm;
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return 2 * sizeof(config);
}

/* Returns the workspace's size. */
static size_t configure(const cairn_op *op, bool b_is_packed, config *chosen) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    *chosen =
        (config){b_is_packed, .batch = cairn_shape_count(out->rank - 2, out->shape), .k_blocks = 1};
    if (cairn_view_count(out) == 0)
        return 0;
    cairn_gemm gemm = choose_order(op, chosen);
    /* Reading b from memory costs about as much as eight rows' arithmetic. */
    double cost = (double)chosen->batch * (double)(gemm.rows + 8) * (double)gemm.columns *
                  (double)(gemm.k_size + 8) * 0.35 / cairn_cpu_isa->lanes /
                  (double)cairn_cpu_isa->gemm->depth(gemm.a.dtype);
    bool is_shared = chosen->streams || chosen->path == CAIRN_PATH_AXPY ||
                     cost - cost / cairn_thread_pool_size() >= LEAST_SAVED_PACKED_NS;
    int64_t tasks = is_shared ? cairn_thread_pool_task_count(INT64_MAX, cost) : 1;
    int64_t wanted = cairn_ceil_div(tasks, chosen->batch);
    if (b_is_packed)
        cut_between_strips(chosen, &gemm, wanted);
    else
        cut_blocks(chosen, &gemm, wanted, !op->matmul.is_member);
    int64_t blocks = block_count(chosen);
    chosen->tasks = chosen->batch * chosen->k_blocks == 1 ? blocks : cairn_min(blocks, tasks);
    if (chosen->k_blocks > 1)
        chosen->partial_bytes =
            (size_t)(chosen->k_blocks * gemm.rows * partial_pitch(chosen)) * sizeof(float);
    chosen->scratch = cairn_cpu_isa->gemm->scratch_size(
        chosen->path, gemm.a.dtype, cairn_min(chosen->block_rows, gemm.rows),
        cairn_min(chosen->block_columns, gemm.columns), gemm.k_size);
    return chosen->partial_bytes +
           chosen->scratch * (size_t)cairn_thread_pool_workers(chosen->tasks);
}

static int packed_word_size(const cairn_op *op, const void *launch) {
    const config *plain = launch;
    const cairn_tensor *b = cairn_op_tensor(op, CAIRN_MATMUL_B);
    if (plain->tasks == 0 || plain->path != CAIRN_PATH_PACKED || plain->transposed ||
        !cairn_dtype_is_float(b->dtype) || b->strides[b->rank - 2] != 1)
        return 0;
    return (int)(cairn_dtype_bytes(b->dtype) * cairn_cpu_isa->gemm->depth(b->dtype));
}

static size_t prepare(const cairn_op *op, void *launch) {
    config *both = launch;
    size_t plain = configure(op, false, &both[0]);
    size_t packed = packed_word_size(op, launch) ? configure(op, true, &both[1]) : 0;
    return plain > packed ? plain : packed;
}

/* Only while the launch runs. */
static const config *config_for(const cairn_op *op, const void *launch) {
    const cairn_buffer *b = cairn_op_tensor(op, CAIRN_MATMUL_B)->buffer;
    return (const config *)launch + (b && b->is_packed);
}

static cairn_dtype dtype_of_sums(cairn_dtype out) {
    return out == CAIRN_INT32 ? CAIRN_INT32 : CAIRN_FLOAT32;
}

/* The GEMM that writes one K block's partial sums to the workspace, with no alpha or bias. */
static cairn_gemm k_block_gemm(const job *shared, int64_t k_block) {
    cairn_gemm gemm = gemm_of(shared->op, 0, shared->config->transposed);
    cairn_matrix sums = {shared->workspace, dtype_of_sums(gemm.out.dtype),
                         partial_pitch(shared->config), 1};
    int64_t k = k_block * CAIRN_AXPY_K_BLOCK;
    gemm.k_size = cairn_min(CAIRN_AXPY_K_BLOCK, gemm.k_size - k);
    gemm.a = cairn_matrix_from(gemm.a, 0, k);
    gemm.b = cairn_matrix_from(gemm.b, k, 0);
    gemm.out = cairn_matrix_from(sums, k_block * gemm.rows, 0);
    gemm.beta = 0;
    gemm.alpha = 1;
    return gemm;
}

/* `top` and `left` are in the orientation that is computed. */
static cairn_epilogue_corner corner_of(const job *shared, int64_t item, int64_t top, int64_t left) {
    const cairn_tensor *out = cairn_op_tensor(shared->op, CAIRN_MATMUL_OUT);
    bool transposed = shared->config->transposed;
    return (cairn_epilogue_corner){shared->epilogue,
                                   item * out->shape[out->rank - 2] + (transposed ? left : top),
                                   transposed ? top : left, transposed};
}

/* A recurrent layer multiplies one weight again and again. Each thread then sweeps its half from
 * either end in turn, and so starts with the blocks that are still in its cache. */
static bool should_reverse(const cairn_op *op, const config *chosen) {
    static _Thread_local const void *swept_forwards;
    const void *weight = cairn_view_data(cairn_op_tensor(op, CAIRN_MATMUL_B));
    bool reverses = chosen->streams && weight == swept_forwards;
    swept_forwards = reverses ? NULL : weight;
    return reverses;
}

static void run_task(void *context, int64_t task, int worker) {
    job *shared = context;
    const config *chosen = shared->config;
    const int64_t half = cairn_thread_pool_size() > 1 ? chosen->tasks / 2 : 0;
    if (shared->is_reversed)
        task = (task < half ? half : half + chosen->tasks) - 1 - task;
    int64_t per_item = chosen->row_blocks * chosen->column_blocks;
    int64_t end = cairn_task_start(block_count(chosen), task + 1, chosen->tasks);
    for (int64_t block = cairn_task_start(block_count(chosen), task, chosen->tasks); block < end;
         block++) {
        cairn_gemm gemm = chosen->k_blocks > 1
                              ? k_block_gemm(shared, block / per_item)
                              : gemm_of(shared->op, block / per_item, chosen->transposed);
        int64_t top = block % per_item / chosen->column_blocks * chosen->block_rows;
        int64_t left = block % chosen->column_blocks * chosen->block_columns;
        gemm.rows = cairn_min(chosen->block_rows, gemm.rows - top);
        gemm.columns = cairn_min(chosen->block_columns, gemm.columns - left);
        gemm.a = cairn_matrix_from(gemm.a, top, 0);
        gemm.b = cairn_matrix_from(gemm.b, 0, left);
        gemm.b_is_packed = chosen->b_is_packed;
        gemm.out = cairn_matrix_from(gemm.out, top, left);
        gemm.bias = cairn_matrix_from(gemm.bias, top, left);
        cairn_epilogue_corner corner = corner_of(shared, block / per_item, top, left);
        if (chosen->k_blocks == 1)
            cairn_epilogue_attach(&corner, &gemm);
        cairn_cpu_isa->gemm->multiply(chosen->path, &gemm,
                                      shared->workspace + chosen->partial_bytes +
                                          (size_t)worker * chosen->scratch);
    }
}

static cairn_status run_with_epilogue(const cairn_op *op, const void *launch, void *workspace,
                                      const cairn_job *kernel) {
    cairn_epilogue epilogue;
    cairn_epilogue_begin(&epilogue, kernel);
    job shared = {op, config_for(op, launch), workspace, &epilogue, false};
    shared.is_reversed = should_reverse(op, shared.config);
    cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
    if (shared.config->k_blocks > 1) {
        cairn_gemm gemm = gemm_of(op, 0, shared.config->transposed);
        cairn_epilogue_corner corner = corner_of(&shared, 0, 0, 0);
        cairn_epilogue_attach(&corner, &gemm);
        cairn_cpu_isa->gemm->sum_k_blocks(&gemm, workspace, partial_pitch(shared.config));
    }
    return cairn_epilogue_end(&epilogue, op);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    return run_with_epilogue(op, launch, workspace, NULL);
}

/* Records the path and orientation in the op. The axpy path's few rows are never tiled. */
static void fix_order(cairn_op *op, cairn_iteration_space *space) {
    config chosen;
    choose_order(op, &chosen);
    op->matmul.path = (int)chosen.path + 1;
    op->matmul.is_transposed = chosen.transposed;
    if (chosen.path == CAIRN_PATH_AXPY)
        space->axes[space->rank - (chosen.transposed ? 2 : 3)].kind = CAIRN_AXIS_WHOLE;
}

/* Split-K has two sweeps: one adds up blocks of K in 32 bits, and one scales the sums, adds the
 * bias and writes the output. */
enum { ADDING, FINISHING, SUMS_PITCH_UNIT = 16 };

static int64_t k_block_size(const cairn_op *op) {
    switch (op->matmul.path - 1) {
    case CAIRN_PATH_PACKED:
        return CAIRN_PACKED_K_BLOCK *
               cairn_cpu_isa->gemm->depth(cairn_op_tensor(op, CAIRN_MATMUL_A)->dtype);
    case CAIRN_PATH_AXPY:
        return CAIRN_AXPY_K_BLOCK;
    default:
        return CAIRN_DOT_K_BLOCK;
    }
}

static void narrow(cairn_operand *operand, int axis, int64_t start, int64_t end) {
    operand->tensor.offset += start * operand->tensor.strides[axis];
    operand->tensor.shape[axis] = end - start;
}

/* The op that adds one block of K to the sums. They are row-major in the orientation that is
 * computed, which may be the transpose. */
static cairn_op k_block_op(const cairn_op *op, int64_t block, cairn_buffer *sums,
                           cairn_operand operands[CAIRN_MATMUL_OPERANDS]) {
    cairn_op part = *op;
    cairn_gemm gemm = gemm_of(op, 0, op->matmul.is_transposed);
    int64_t start = block * k_block_size(op);
    int64_t end = cairn_min(start + k_block_size(op), gemm.k_size);
    part.operands = memcpy(operands, op->operands, CAIRN_MATMUL_OPERANDS * sizeof *operands);
    narrow(&operands[CAIRN_MATMUL_A], operands[CAIRN_MATMUL_A].tensor.rank - 1, start, end);
    narrow(&operands[CAIRN_MATMUL_B], operands[CAIRN_MATMUL_B].tensor.rank - 2, start, end);
    cairn_tensor *out = &operands[CAIRN_MATMUL_OUT].tensor;
    out->buffer = sums;
    out->dtype = dtype_of_sums(out->dtype);
    out->offset = 0;
    out->strides[out->rank - (op->matmul.is_transposed ? 1 : 2)] =
        cairn_round_up(gemm.columns, SUMS_PITCH_UNIT);
    out->strides[out->rank - (op->matmul.is_transposed ? 2 : 1)] = 1;
    operands[CAIRN_MATMUL_BIAS] = (cairn_operand){*out, CAIRN_READ};
    part.matmul.alpha = 1;
    part.matmul.beta = block > 0 ? 1 : 0;
    return part;
}

/* K is not split in a batch: the tiler divides that into single matrices first. */
static void plan_split(const cairn_job *whole, cairn_split *out) {
    const cairn_op *op = &whole->op;
    cairn_gemm gemm = gemm_of(op, 0, op->matmul.is_transposed);
    bool is_batch = ((const config *)whole->launch)->batch != 1;
    *out = (cairn_split){
        .unit = is_batch ? gemm.k_size : k_block_size(op),
        .partials =
            (size_t)(gemm.rows * cairn_round_up(gemm.columns, SUMS_PITCH_UNIT)) * sizeof(float),
        .sweep_count = 2,
        .sweeps = {[ADDING] = {1U << CAIRN_MATMUL_A | 1U << CAIRN_MATMUL_B, false},
                   [FINISHING] = {1U << CAIRN_MATMUL_OUT | 1U << CAIRN_MATMUL_BIAS, true}}};
    const int64_t first_and_last[] = {0, (gemm.k_size - 1) / k_block_size(op)};
    for (int i = 0; i < 2; i++) {
        cairn_operand operands[CAIRN_MATMUL_OPERANDS];
        cairn_op part = k_block_op(op, first_and_last[i], NULL, operands);
        config chosen;
        out->workspace =
            (size_t)cairn_max((int64_t)out->workspace, (int64_t)configure(&part, false, &chosen));
    }
}

static cairn_status run_split(const cairn_job *whole, cairn_split_range range, void *partials,
                              void *workspace) {
    if (range.sweep == FINISHING) {
        cairn_gemm gemm = gemm_of(&whole->op, 0, whole->op.matmul.is_transposed);
        gemm.k_size = 1; /* the sums count as one K block */
        cairn_cpu_isa->gemm->sum_k_blocks(&gemm, partials,
                                          cairn_round_up(gemm.columns, SUMS_PITCH_UNIT));
        return CAIRN_OK;
    }
    cairn_buffer sums = {.data = partials};
    for (int64_t block = range.first; block < range.first + range.count; block++) {
        cairn_operand operands[CAIRN_MATMUL_OPERANDS];
        cairn_op part = k_block_op(&whole->op, block, &sums, operands);
        config chosen;
        configure(&part, false, &chosen);
        CAIRN_TRY(run(&part, &chosen, workspace));
    }
    return CAIRN_OK;
}

/* The most that any path needs for the whole GEMM, transposed or not. */
static size_t most_workspace(const cairn_op *op) {
    cairn_gemm whole = gemm_of(op, 0, false);
    int64_t most = 0;
    for (int i = 0; i < 2 * CAIRN_PATH_COUNT; i++)
        most = cairn_max(most, (int64_t)cairn_cpu_isa->gemm->scratch_size(
                                   (cairn_gemm_path)(i / 2), whole.a.dtype,
                                   i % 2 ? whole.columns : whole.rows,
                                   i % 2 ? whole.rows : whole.columns, whole.k_size));
    return (size_t)(most * cairn_thread_pool_size());
}

const cairn_executor cairn_matmul_executor = {.launch_size = launch_size,
                                              .prepare = prepare,
                                              .run = run,
                                              .run_with_epilogue = run_with_epilogue,
                                              .packed_word_size = packed_word_size,
                                              .most_workspace = most_workspace,
                                              .fix_order = fix_order,
                                              .plan_split = plan_split,
                                              .run_split = run_split};
