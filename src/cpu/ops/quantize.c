/* Converts weights and activations to their packed forms, and weights back. Threads share rows. */
#include <inttypes.h>

#include "base/pages.h"
#include "cpu/executor.h"
#include "cpu/simd/isa.h"
#include "cpu/thread_pool.h"
#include "ir/quantized.h"

/* Picoseconds for one value on a core with 16 lanes. */
enum { ACTIVATION_PS = 250, DEQUANTIZE_PS = 400, PACK_PS = 3000 };

typedef struct config {
    int64_t units, tasks; /* a unit is a row of the output: a panel, if that is a weight */
    size_t scratch;       /* for each worker */
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    void (*run_unit)(struct job *shared, int64_t unit, void *scratch);
    cairn_matrix matrices[CAIRN_PACK_OPERANDS];
    char *workspace;
    atomic_bool failed;
    /* For the tiler, in bytes of the weight's buffer: see find_pages and run_window. */
    cairn_extent window;
    atomic_bool *picked;
} job;

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static size_t share_rows(const cairn_op *op, config *chosen, int64_t picoseconds, size_t scratch) {
    /* A weight without columns may still have 2^48 rows, which nothing should walk. */
    int64_t units = op->quantized.columns > 0 ? cairn_op_tensor(op, 0)->shape[0] : 0;
    double values = (double)units * (double)op->quantized.columns;
    double cost = values * (double)picoseconds * 0.016 / cairn_cpu_isa->lanes;
    *chosen = (config){units, cairn_thread_pool_task_count(units, cost), scratch};
    return scratch * (size_t)cairn_thread_pool_workers(chosen->tasks);
}

static void run_task(void *context, int64_t task, int worker) {
    job *shared = context;
    const config *chosen = shared->config;
    char *scratch = chosen->scratch ? shared->workspace + (size_t)worker * chosen->scratch : NULL;
    int64_t end = cairn_task_start(chosen->units, task + 1, chosen->tasks);
    for (int64_t unit = cairn_task_start(chosen->units, task, chosen->tasks); unit < end; unit++)
        shared->run_unit(shared, unit, scratch);
}

static void run_units(job *shared) {
    for (int i = 0; i < shared->op->operand_count; i++)
        shared->matrices[i] = cairn_matrix_in(cairn_op_tensor(shared->op, i), 2, 0);
    cairn_thread_pool_run(shared->config->tasks, run_task, shared);
}

static size_t prepare_activations(const cairn_op *op, void *launch) {
    return share_rows(op, launch, ACTIVATION_PS, 0);
}

static void quantize_row(job *shared, int64_t row, void *scratch) {
    (void)scratch;
    const cairn_quantized_attributes *own = &shared->op->quantized;
    cairn_cpu_isa->quantized->quantize_activations(
        (cairn_activations *)cairn_matrix_from(shared->matrices[CAIRN_PACK_OUT], row, 0).data,
        cairn_matrix_from(shared->matrices[CAIRN_PACK_SOURCE], row, 0), own->columns, &own->format);
}

static cairn_status run_activations(const cairn_op *op, const void *launch, void *workspace) {
    run_units(&(job){.op = op, .config = launch, .run_unit = quantize_row, .workspace = workspace});
    return CAIRN_OK;
}

const cairn_executor cairn_activations_executor = {
    .launch_size = launch_size, .prepare = prepare_activations, .run = run_activations};

static size_t prepare_pack(const cairn_op *op, void *launch) {
    int64_t group =
        cairn_min(op->quantized.format.group, cairn_round_up(op->quantized.columns, CAIRN_CHUNK));
    /* Given codes need no scratch, whose page the smallest budget could not spare. */
    int64_t floats = cairn_op_has(op, CAIRN_PACK_SCALES) ? 0 : group * CAIRN_PANEL_ROWS;
    return share_rows(op, launch, (int64_t)PACK_PS * CAIRN_PANEL_ROWS,
                      (size_t)floats * sizeof(float));
}

static void write_panel(job *shared, int64_t panel, void *scratch) {
    const cairn_op *op = shared->op;
    const cairn_quantized_kernels *kernels = cairn_cpu_isa->quantized;
    const int64_t top = panel * CAIRN_PANEL_ROWS;
    const int64_t rows =
        cairn_min(cairn_op_tensor(op, CAIRN_PACK_SOURCE)->shape[0] - top, CAIRN_PANEL_ROWS);
    cairn_matrix lists[CAIRN_PACK_OPERANDS];
    for (int i = CAIRN_PACK_SOURCE; i < CAIRN_PACK_OPERANDS; i++)
        lists[i] = cairn_matrix_from(shared->matrices[i], top, 0);
    char *out = cairn_matrix_from(shared->matrices[CAIRN_PACK_OUT], panel, 0).data;
    if (!(cairn_op_has(op, CAIRN_PACK_SCALES)
              ? kernels->pack_panel(out, lists, rows, op->quantized.columns, &op->quantized.format)
              : kernels->quantize_panel(out, lists[CAIRN_PACK_SOURCE], rows, op->quantized.columns,
                                        &op->quantized.format, scratch)))
        atomic_store(&shared->failed, true);
}

static cairn_status run_pack(const cairn_op *op, const void *launch, void *workspace) {
    job shared = {.op = op, .config = launch, .run_unit = write_panel, .workspace = workspace};
    run_units(&shared);
    if (shared.failed && cairn_op_has(op, CAIRN_PACK_SCALES))
        return CAIRN_FAIL(CAIRN_BAD_VALUE,
                          "%s: a scale or offset is NaN or infinite, or a code has over %d bits",
                          op->name, op->quantized.format.bits);
    if (shared.failed)
        return CAIRN_FAIL(CAIRN_BAD_VALUE,
                          "%s: a weight is NaN or infinite, or too large for %s scales", op->name,
                          cairn_dtype_name(op->quantized.format.scale_dtype));
    return CAIRN_OK;
}

const cairn_executor cairn_pack_executor = {
    .launch_size = launch_size, .prepare = prepare_pack, .run = run_pack};

static size_t prepare_dequantize(const cairn_op *op, void *launch) {
    return share_rows(op, launch, DEQUANTIZE_PS, 0);
}

static int64_t source_row(const cairn_op *op, int64_t row) {
    const cairn_tensor *indices = cairn_op_tensor(op, CAIRN_DEQUANTIZE_INDICES);
    if (!cairn_op_has(op, CAIRN_DEQUANTIZE_INDICES))
        return row;
    const void *list = cairn_view_data(indices);
    return indices->dtype == CAIRN_INT64 ? ((const int64_t *)list)[row * indices->strides[0]]
                                         : ((const int32_t *)list)[row * indices->strides[0]];
}

static cairn_status check_indices(const cairn_op *op) {
    for (int64_t row = 0; row < cairn_op_tensor(op, CAIRN_DEQUANTIZE_OUT)->shape[0]; row++) {
        int64_t index = source_row(op, row);
        if (index < 0 || index >= op->quantized.rows)
            return CAIRN_FAIL(CAIRN_OUT_OF_RANGE,
                              "%s: index %" PRId64
                              " is out of bounds for dimension 0 with size %" PRId64,
                              op->name, index, op->quantized.rows);
    }
    return CAIRN_OK;
}

/* A row belongs to the page, and the window, in which its panel starts. */
static void dequantize_row(job *shared, int64_t row, void *scratch) {
    (void)scratch;
    const cairn_op *op = shared->op;
    const cairn_matrix weight = shared->matrices[CAIRN_DEQUANTIZE_WEIGHT];
    const int64_t index = source_row(op, row);
    const int64_t skipped = index / CAIRN_PANEL_ROWS * weight.row_stride;
    const int64_t start = cairn_op_tensor(op, CAIRN_DEQUANTIZE_WEIGHT)->offset + skipped;
    if (shared->picked)
        atomic_store_explicit(
            &shared->picked[(start - shared->window.begin) / (int64_t)CAIRN_HUGE_PAGE], true,
            memory_order_relaxed);
    else if (start >= shared->window.begin && start < shared->window.end)
        cairn_cpu_isa->quantized->dequantize_row(
            cairn_matrix_from(shared->matrices[CAIRN_DEQUANTIZE_OUT], row, 0),
            weight.data + skipped, index % CAIRN_PANEL_ROWS, op->quantized.columns,
            &op->quantized.format);
}

static cairn_status run_dequantize(const cairn_op *op, const void *launch, void *workspace) {
    (void)workspace;
    CAIRN_TRY(check_indices(op));
    run_units(
        &(job){.op = op, .config = launch, .run_unit = dequantize_row, .window = {0, INT64_MAX}});
    return CAIRN_OK;
}

static cairn_status find_pages(const cairn_job *whole, int64_t base, atomic_bool *picked) {
    CAIRN_TRY(check_indices(&whole->op));
    if (picked)
        run_units(&(job){.op = &whole->op,
                         .config = whole->launch,
                         .run_unit = dequantize_row,
                         .window = {base, base},
                         .picked = picked});
    return CAIRN_OK;
}

static void run_window(const cairn_job *whole, cairn_extent window) {
    run_units(&(job){
        .op = &whole->op, .config = whole->launch, .run_unit = dequantize_row, .window = window});
}

const cairn_executor cairn_dequantize_executor = {.launch_size = launch_size,
                                                  .prepare = prepare_dequantize,
                                                  .run = run_dequantize,
                                                  .find_pages = find_pages,
                                                  .run_window = run_window};
