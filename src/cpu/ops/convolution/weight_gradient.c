/* Runs a convolution's weight gradient: the transposed patches of each box, times the output's
 * gradient there. The boxes' products are added in order.
 *
 * Threads take blocks of the weight. Where that is too small to share they take boxes too, keep
 * each one's product, and add those afterwards. */
#include <string.h>

#include "cpu/executor.h"
#include "cpu/ops/convolution/sharing.h"
#include "cpu/thread_pool.h"

enum {
    /* A block's sums stay in L2 beside one box's factors. */
    BLOCK_FLOATS = 80 << 10,
    BLOCK_COLUMNS = 256,
    /* The room for boxes' products: the larger of these two. */
    KEPT_FLOATS = 1 << 20,
    KEPT_FLOATS_PER_THREAD = 64 << 10,
    /* Fewer boxes at a time do not repay keeping their products. */
    LEAST_KEPT = 4
};

typedef struct config {
    int64_t inputs, columns; /* a block's channels */
    int64_t input_blocks, blocks, boxes;
    int64_t kept;  /* 0, or the boxes whose products are kept at a time */
    int64_t pitch; /* of sums for the whole weight, whose rows are its input channels and taps */
    double nanoseconds; /* for one box */
    size_t sums_size, scratch;
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    char *scratch;
    /* NULL if each task sums a block over all boxes, and writes it. Otherwise those of the whole
     * weight, or a list of them with one for each box. */
    float *sums;
    bool keeps_boxes;
    int64_t first_box, boxes, tasks;
} job;

typedef struct task {
    const cairn_op *op;
    cairn_convolution_sizes sizes;
    int64_t first_input, inputs, left, columns;
    cairn_patches patches;
    cairn_pixel *list;
    float *factors, *sums;
    int64_t pitch;
    void *gemm_scratch;
} task;

static const cairn_tensor *gradient_of(const cairn_op *op) {
    return cairn_op_tensor(op, CAIRN_MATMUL_B);
}

static bool is_depthwise(const cairn_op *op) {
    return op->convolution.method == CAIRN_DEPTHWISE;
}

static int64_t pitch_for(int64_t columns) {
    return cairn_round_up(columns, CAIRN_CHANNEL_BLOCK) | CAIRN_CHANNEL_BLOCK;
}

static size_t carve_scratch(task *self, const cairn_op *op, const config *chosen,
                            cairn_carver carver) {
    const int64_t pixels = cairn_box_pixels(op->convolution.box);
    const int64_t slab = cairn_slab_columns(op, chosen->columns);
    self->op = op;
    self->sizes = cairn_convolution_sizes_of(op);
    const int64_t rows = chosen->inputs * self->sizes.taps;
    cairn_patches_carve(&self->patches, op, op->convolution.box,
                        is_depthwise(op) ? slab : chosen->inputs, &carver);
    self->list = cairn_carve(&carver, cairn_max(pixels, rows), sizeof(cairn_pixel));
    self->factors = cairn_carve(&carver, pixels * slab, sizeof(float));
    self->pitch = pitch_for(chosen->columns);
    self->sums = cairn_carve(&carver, rows * self->pitch, sizeof(float));
    if (!is_depthwise(op))
        self->gemm_scratch = cairn_carve(&carver, 1,
                                         cairn_cpu_isa->gemm->scratch_size(
                                             CAIRN_PATH_PACKED, CAIRN_FLOAT32, rows, slab, pixels));
    return carver.used;
}

static void cut_blocks(config *chosen, const cairn_op *op, int64_t down, int64_t across) {
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    int64_t channels = sizes.groups * sizes.outputs;
    chosen->inputs = cairn_ceil_div(sizes.inputs, down);
    if (chosen->inputs > CAIRN_CHANNEL_BLOCK)
        chosen->inputs =
            cairn_min(cairn_round_up(chosen->inputs, CAIRN_CHANNEL_BLOCK), sizes.inputs);
    chosen->columns = cairn_min(
        cairn_round_up(cairn_ceil_div(channels, across), cairn_column_unit(op)), channels);
    chosen->input_blocks = cairn_ceil_div(sizes.inputs, chosen->inputs);
    chosen->blocks = chosen->input_blocks * cairn_ceil_div(channels, chosen->columns);
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static int64_t task_count(const config *chosen, int64_t units, int64_t boxes) {
    return cairn_thread_pool_task_count(units, chosen->nanoseconds * (double)boxes);
}

/* Whether the threads all have work, but for a quarter of them in the last turn. Each further cut
 * stages the same factors again. */
static bool is_even(const config *chosen, int64_t threads) {
    const int64_t units = chosen->blocks * cairn_max(chosen->kept, 1);
    const int64_t idle = cairn_round_up(units, threads) - units;
    return 4 * idle <= threads || (chosen->kept && units >= 2 * threads);
}

static size_t prepare(const cairn_op *op, void *launch) {
    const cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    const int64_t channels = sizes.groups * sizes.outputs;
    const int64_t rows = sizes.inputs * sizes.taps;
    config *chosen = launch;
    *chosen = (config){.boxes = cairn_box_count(gradient_of(op)->shape, op->convolution.box),
                       .pitch = pitch_for(channels)};
    chosen->sums_size = (size_t)(rows * chosen->pitch) * sizeof(float);
    chosen->nanoseconds = cairn_product_nanoseconds((double)(rows + 16) * (double)channels *
                                                    (double)cairn_box_pixels(op->convolution.box));
    const int64_t threads = cairn_thread_pool_workers(task_count(chosen, INT64_MAX, chosen->boxes));
    int64_t across = cairn_ceil_div(channels, BLOCK_COLUMNS);
    int64_t down = cairn_ceil_div(rows * cairn_ceil_div(channels, across), BLOCK_FLOATS);
    cut_blocks(chosen, op, down, across);
    const int64_t floats = cairn_max(KEPT_FLOATS, KEPT_FLOATS_PER_THREAD * threads);
    const int64_t room = cairn_min(floats / (rows * chosen->pitch), chosen->boxes);
    if (threads > 1 && chosen->blocks < 2 * threads && room >= LEAST_KEPT &&
        (room == chosen->boxes || 2 * room >= threads))
        chosen->kept = room;
    for (int64_t tries = 0; !is_even(chosen, threads) && tries < 2 * threads; tries++) {
        bool is_wide = sizes.groups > 1 || chosen->columns > chosen->inputs * sizes.taps;
        *(is_wide && chosen->columns > cairn_column_unit(op) ? &across : &down) += 1;
        cut_blocks(chosen, op, down, across);
    }
    task unused;
    chosen->scratch = carve_scratch(&unused, op, chosen, (cairn_carver){0});
    return chosen->scratch * (size_t)threads +
           (chosen->kept ? (size_t)(chosen->kept + 1) * chosen->sums_size : 0);
}

/* Stages the gradient as a packed weight's strips, or as a depthwise block. */
static void stage_factors(const task *self, cairn_pixel_list list, int64_t left, int64_t count) {
    const int64_t strip = is_depthwise(self->op) ? CAIRN_CHANNEL_BLOCK : cairn_strip_columns();
    for (int64_t j = 0; j < count; j += strip) {
        int64_t width = cairn_min(strip, count - j);
        cairn_cpu_isa->convolution->gather(
            self->factors + j * list.count, is_depthwise(self->op) ? strip : width,
            cairn_channels_of(gradient_of(self->op), left + j, width), list);
    }
}

/* `sums` starts at the block's corner. */
static void multiply_box(task *self, int64_t index, cairn_matrix sums, bool adds) {
    const cairn_op *op = self->op;
    const cairn_box box = cairn_box_at(gradient_of(op)->shape, op->convolution.box, index);
    const cairn_pixel_list list = cairn_list_pixels(self->list, gradient_of(op), &box);
    const int64_t slab = cairn_slab_columns(op, self->columns);
    const int64_t rows = self->inputs * self->sizes.taps;
    cairn_patches_enter(&self->patches, &box, self->inputs);
    for (int64_t column = 0; column < self->columns; column += slab) {
        const int64_t left = self->left + column;
        const int64_t count = cairn_min(slab, self->columns - column);
        const cairn_matrix out = cairn_matrix_from(sums, 0, column);
        const cairn_indirect_matrix patches = cairn_patches_read(
            &self->patches, left / self->sizes.outputs * self->sizes.inputs + self->first_input,
            is_depthwise(op) ? count : self->inputs);
        const cairn_indirect_matrix transposed = {patches.data, patches.steps, patches.rows};
        stage_factors(self, list, left, count);
        if (is_depthwise(op)) {
            float *to = (float *)out.data;
            cairn_cpu_isa->convolution->depthwise(&(cairn_depthwise){
                transposed, rows, list.count, count, 1, self->factors, adds ? to : NULL, to,
                CAIRN_CHANNEL_BLOCK, out.row_stride, out.row_stride, NULL});
            continue;
        }
        cairn_gemm gemm = {.rows = rows,
                           .columns = count,
                           .k_size = list.count,
                           .a = {.data = out.data, .dtype = CAIRN_FLOAT32},
                           .b = {(char *)self->factors, CAIRN_FLOAT32, 1, list.count},
                           .out = out,
                           .bias = out,
                           .alpha = 1,
                           .beta = adds,
                           .indirect = &transposed,
                           .b_is_packed = true};
        cairn_cpu_isa->gemm->multiply(CAIRN_PATH_PACKED, &gemm, self->gemm_scratch);
    }
}

/* The sums' rows are in the order of K. */
static void write_block(const task *self, cairn_matrix sums) {
    const cairn_tensor *out = cairn_op_tensor(self->op, CAIRN_MATMUL_OUT);
    const int64_t taps = self->sizes.taps;
    const bool taps_are_inner = self->op->convolution.taps_are_inner;
    const int64_t outer = taps_are_inner ? self->inputs : taps;
    const int64_t inner = taps_are_inner ? taps : self->inputs;
    for (int64_t i = 0; i < outer; i++)
        for (int64_t j = 0; j < inner; j++)
            self->list[i * inner + j] = (cairn_pixel){self->first_input * out->strides[0] +
                                                          i * out->strides[!taps_are_inner] +
                                                          j * out->strides[taps_are_inner],
                                                      i * inner + j};
    cairn_cpu_isa->convolution->scatter((float *)sums.data, sums.row_stride,
                                        cairn_channels_of(out, self->left, self->columns),
                                        (cairn_pixel_list){self->list, outer * inner});
}

/* Enters a block, and gives its corner in the job's `index`th sums, or the task's own. */
static cairn_matrix enter_block(task *self, const job *shared, int64_t block, int64_t index) {
    const config *chosen = shared->config;
    self->first_input = block % chosen->input_blocks * chosen->inputs;
    self->inputs = cairn_min(chosen->inputs, self->sizes.inputs - self->first_input);
    self->left = block / chosen->input_blocks * chosen->columns;
    self->columns =
        cairn_min(chosen->columns, self->sizes.groups * self->sizes.outputs - self->left);
    if (!shared->sums)
        return (cairn_matrix){(char *)self->sums, CAIRN_FLOAT32, self->pitch, 1};
    cairn_matrix whole = {(char *)shared->sums + (size_t)index * chosen->sums_size, CAIRN_FLOAT32,
                          chosen->pitch, 1};
    return cairn_matrix_from(whole, self->first_input * self->sizes.taps, self->left);
}

/* With no boxes to add, it writes the job's sums to the output. */
static void run_task(void *context, int64_t index, int worker) {
    const job *shared = context;
    const config *chosen = shared->config;
    const int64_t units = chosen->blocks * (shared->keeps_boxes ? shared->boxes : 1);
    task self;
    carve_scratch(&self, shared->op, chosen,
                  (cairn_carver){shared->scratch + (size_t)worker * chosen->scratch, 0});
    int64_t end = cairn_task_start(units, index + 1, shared->tasks);
    for (int64_t unit = cairn_task_start(units, index, shared->tasks); unit < end; unit++) {
        int64_t own = unit / chosen->blocks;
        cairn_matrix sums = enter_block(&self, shared, unit % chosen->blocks, own);
        int64_t first = shared->first_box + own;
        for (int64_t box = first; box < first + (shared->keeps_boxes ? 1 : shared->boxes); box++)
            multiply_box(&self, box, sums, box > 0 && !shared->keeps_boxes);
        if (!shared->sums || shared->boxes == 0)
            write_block(&self, sums);
    }
}

static void run_job(job shared) {
    const config *chosen = shared.config;
    int64_t units = chosen->blocks * (shared.keeps_boxes ? shared.boxes : 1);
    shared.tasks = task_count(chosen, units, cairn_max(shared.boxes, 1));
    cairn_thread_pool_run(shared.tasks, run_task, &shared);
}

static char *scratch_in(const config *chosen, void *workspace) {
    return (char *)workspace + (chosen->kept ? (size_t)(chosen->kept + 1) * chosen->sums_size : 0);
}

/* The products of a job's boxes, and the whole weight's sums that they are added to. */
typedef struct addition {
    const job *kept;
    float *sums;
    int64_t floats, tasks;
} addition;

static void add_kept(void *context, int64_t index, int worker) {
    (void)worker;
    const addition *self = context;
    const int64_t blocks = self->floats / CAIRN_CHANNEL_BLOCK;
    const int64_t first = cairn_task_start(blocks, index, self->tasks) * CAIRN_CHANNEL_BLOCK;
    const int64_t count =
        cairn_task_start(blocks, index + 1, self->tasks) * CAIRN_CHANNEL_BLOCK - first;
    float *sums = self->sums + first;
    for (int64_t i = 0; i < self->kept->boxes; i++) {
        const float *product = self->kept->sums + i * self->floats + first;
        if (self->kept->first_box + i == 0)
            memcpy(sums, product, (size_t)count * sizeof(float));
        else
            cairn_cpu_isa->loops->of[CAIRN_P_ADD][CAIRN_F32](sums, sums, product, NULL, count);
    }
}

/* Adds some boxes' products to the whole weight's sums, which box 0 starts afresh. */
static void add_boxes(const cairn_op *op, const config *chosen, void *workspace, float *sums,
                      int64_t first, int64_t count) {
    job shared = {op, chosen, scratch_in(chosen, workspace), sums, false, first, count, 0};
    if (!chosen->kept) {
        run_job(shared);
        return;
    }
    const int64_t floats = (int64_t)(chosen->sums_size / sizeof(float));
    shared.sums = (float *)workspace + floats;
    shared.keeps_boxes = true;
    for (; shared.first_box < first + count; shared.first_box += shared.boxes) {
        shared.boxes = cairn_min(chosen->kept, first + count - shared.first_box);
        run_job(shared);
        addition all = {&shared, NULL, floats,
                        cairn_thread_pool_task_count(floats / CAIRN_CHANNEL_BLOCK,
                                                     (double)(floats * shared.boxes) * 0.1)};
        all.sums = sums;
        cairn_thread_pool_run(all.tasks, add_kept, &all);
    }
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    const config *chosen = launch;
    job whole = {op, chosen, scratch_in(chosen, workspace), .boxes = chosen->boxes};
    if (chosen->kept) {
        add_boxes(op, chosen, workspace, workspace, 0, chosen->boxes);
        whole.sums = workspace;
        whole.boxes = 0;
    }
    run_job(whole);
    return CAIRN_OK;
}

enum { ADDING, WRITING };

static void plan_split(const cairn_job *whole, cairn_split *out) {
    const uint32_t gradient = 1U << CAIRN_MATMUL_OUT;
    *out = (cairn_split){.unit = 1,
                         .partials = ((const config *)whole->launch)->sums_size,
                         .workspace = whole->workspace,
                         .sweep_count = 2,
                         .sweeps = {[ADDING] = {~gradient, false}, [WRITING] = {gradient, true}}};
}

static cairn_status run_split(const cairn_job *whole, cairn_split_range range, void *partials,
                              void *workspace) {
    if (range.sweep == ADDING)
        add_boxes(&whole->op, whole->launch, workspace, partials, range.first, range.count);
    else
        run_job((job){&whole->op, whole->launch, scratch_in(whole->launch, workspace),
                      .sums = partials});
    return CAIRN_OK;
}

const cairn_executor cairn_weight_gradient_executor = {.launch_size = launch_size,
                                                       .prepare = prepare,
                                                       .run = run,
                                                       .plan_split = plan_split,
                                                       .run_split = run_split};
