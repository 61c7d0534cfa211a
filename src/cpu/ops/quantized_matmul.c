/* Shares a product with a quantised weight among the thread pool, by blocks of its output. */
#include "cpu/executor.h"
#include "cpu/interpreter/epilogue.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "ir/quantized.h"

enum {
    /* Each block starts new sequential reads of the weight, and short ones are slow. */
    LEAST_BLOCK_BYTES = 256 << 10,
    /* A block unpacks its part of the weight, which this many rows repay. */
    LEAST_BLOCK_ROWS = 192
};

typedef struct config {
    const cairn_microkernel *kernel;
    int64_t row_blocks, column_blocks, column_unit;
    size_t scratch; /* for each worker */
} config;

typedef struct job {
    cairn_gemm gemm;
    const config *config;
    char *workspace;
    cairn_epilogue *epilogue;
} job;

static cairn_gemm gemm_of(const cairn_op *op) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    return (cairn_gemm){.rows = out->shape[0],
                        .columns = out->shape[1],
                        .k_size = op->quantized.columns,
                        .a = cairn_matrix_in(cairn_op_tensor(op, CAIRN_MATMUL_A), 2, 0),
                        .b = cairn_matrix_in(cairn_op_tensor(op, CAIRN_MATMUL_B), 2, 0),
                        .out = cairn_matrix_in(out, 2, 0),
                        .bias = cairn_matrix_in(cairn_op_tensor(op, CAIRN_MATMUL_BIAS), 2, 0),
                        .alpha = 1,
                        .beta = cairn_op_has(op, CAIRN_MATMUL_BIAS) ? 1 : 0,
                        .format = &op->quantized.format};
}

/* Whole tiles or pairs of panels, unless they are so few that the blocks would be uneven. That
 * matters most where many threads have one block each. */
static int64_t column_unit(const cairn_gemm *gemm, const cairn_microkernel *kernel, int64_t down,
                           int64_t across) {
    if (gemm->columns >= 8 * across * kernel->tile_columns)
        return kernel->tile_columns;
    const int64_t panels = cairn_ceil_div(gemm->columns, across * CAIRN_PANEL_ROWS);
    const bool is_uneven =
        panels % 2 != 0 && across > 2 && down * across <= cairn_thread_pool_size();
    return gemm->columns >= 2 * across * CAIRN_PANEL_ROWS && !is_uneven ? 2 * CAIRN_PANEL_ROWS
                                                                        : CAIRN_PANEL_ROWS;
}

static config cut_blocks(const cairn_gemm *gemm) {
    const cairn_microkernel *kernel = cairn_microkernel_for(CAIRN_FACTORS_QUANTIZED);
    const int64_t panels = cairn_ceil_div(gemm->columns, CAIRN_PANEL_ROWS);
    const double bytes = (double)panels * (double)cairn_panel_bytes(gemm->format, gemm->k_size);
    /* Reading the weight from memory costs about as much as four rows' arithmetic. */
    const double work = bytes * (double)(gemm->rows + 4) / 5;
    const int64_t wanted = cairn_thread_pool_task_count(INT64_MAX, work / cairn_cpu_isa->lanes);
    const int64_t threads = cairn_thread_pool_workers(wanted);
    int64_t blocks = (int64_t)(work < (double)wanted * LEAST_BLOCK_BYTES ? work / LEAST_BLOCK_BYTES
                                                                         : (double)wanted);
    blocks = cairn_max(blocks - blocks % threads, threads);
    int64_t down = cairn_clamp(gemm->rows / LEAST_BLOCK_ROWS, 1, blocks);
    int64_t across = cairn_clamp(cairn_ceil_div(gemm->columns, kernel->tile_columns), 1,
                                 cairn_ceil_div(blocks, down));
    if (across * down < threads) /* narrower blocks waste lanes, but that beats an idle thread */
        across = cairn_clamp(panels, 1, cairn_ceil_div(threads, down));
    if (across * down < threads)
        down = cairn_clamp(gemm->rows / kernel->tile_rows, down, cairn_ceil_div(threads, across));
    return (config){kernel, down, across, column_unit(gemm, kernel, down, across),
                    kernel->scratch_size(gemm->rows, gemm->columns, gemm->k_size)};
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static size_t prepare(const cairn_op *op, void *launch) {
    cairn_gemm gemm = gemm_of(op);
    config *chosen = launch;
    *chosen = cut_blocks(&gemm);
    return chosen->scratch *
           (size_t)cairn_thread_pool_workers(chosen->row_blocks * chosen->column_blocks);
}

static int64_t block_start(int64_t length, int64_t unit, int64_t index, int64_t count) {
    return cairn_min(cairn_task_start(cairn_ceil_div(length, unit), index, count) * unit, length);
}

static void run_task(void *context, int64_t task, int worker) {
    job *shared = context;
    const config *chosen = shared->config;
    const cairn_microkernel *kernel = chosen->kernel;
    cairn_gemm gemm = shared->gemm;
    const int64_t down = task / chosen->column_blocks;
    const int64_t across = task % chosen->column_blocks;
    const int64_t unit = chosen->column_unit;
    cairn_epilogue_corner own = {
        shared->epilogue, block_start(gemm.rows, kernel->tile_rows, down, chosen->row_blocks),
        block_start(gemm.columns, unit, across, chosen->column_blocks), false};
    gemm.rows = block_start(gemm.rows, kernel->tile_rows, down + 1, chosen->row_blocks) - own.top;
    gemm.columns = block_start(gemm.columns, unit, across + 1, chosen->column_blocks) - own.left;
    if (gemm.rows == 0 || gemm.columns == 0)
        return;
    gemm.a = cairn_matrix_from(gemm.a, own.top, 0);
    gemm.b = cairn_matrix_from(gemm.b, own.left / CAIRN_PANEL_ROWS, 0);
    gemm.out = cairn_matrix_from(gemm.out, own.top, own.left);
    gemm.bias = cairn_matrix_from(gemm.bias, own.top, own.left);
    cairn_epilogue_attach(&own, &gemm);
    kernel->multiply(&gemm, shared->workspace + (size_t)worker * chosen->scratch);
}

static cairn_status run_with_epilogue(const cairn_op *op, const void *launch, void *workspace,
                                      const cairn_job *kernel) {
    const config *chosen = launch;
    cairn_epilogue epilogue;
    cairn_epilogue_begin(&epilogue, kernel);
    job shared = {gemm_of(op), chosen, workspace, &epilogue};
    cairn_thread_pool_run(chosen->row_blocks * chosen->column_blocks, run_task, &shared);
    return cairn_epilogue_end(&epilogue, op);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    return run_with_epilogue(op, launch, workspace, NULL);
}

static size_t most_workspace(const cairn_op *op) {
    cairn_gemm gemm = gemm_of(op);
    return cut_blocks(&gemm).scratch * (size_t)cairn_thread_pool_size();
}

const cairn_executor cairn_quantized_matmul_executor = {.launch_size = launch_size,
                                                        .prepare = prepare,
                                                        .run = run,
                                                        .run_with_epilogue = run_with_epilogue,
                                                        .most_workspace = most_workspace};
