/* Runs a convolution. A task multiplies a box's patches by some of the weight's columns, straight
 * into the output if that is a matrix of floats there, and otherwise through scratch memory. */
#include <math.h>
#include <string.h>

#include "cpu/interpreter/epilogue.h"
#include "cpu/ops/convolution/sharing.h"
#include "cpu/thread_pool.h"

typedef struct config {
    cairn_convolution_shares shares;
    size_t scratch; /* for each worker */
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    int64_t tasks; /* the thread pool's, each of which runs some of the shares' */
    char *workspace;
    cairn_epilogue epilogue;
} job;

typedef struct task {
    const cairn_op *op;
    cairn_convolution_sizes sizes;
    cairn_box box;
    int64_t pixels, left, columns;
    int64_t slab; /* the most columns that are multiplied at once */
    cairn_patches patches;
    cairn_pixel *list;
    int64_t pitch; /* of the next three */
    float *bias, *results, *exact_results;
    float *factors;
    int64_t factors_from; /* the first of the columns whose weights those are, or -1 */
    void *kernel_scratch;
} task;

static const cairn_tensor *output_of(const task *self) {
    return cairn_op_tensor(self->op, CAIRN_MATMUL_OUT);
}

static size_t carve_scratch(task *self, const cairn_op *op, const cairn_convolution_shares *shares,
                            cairn_carver carver) {
    const cairn_convolution_method method = op->convolution.method;
    const bool is_depthwise = cairn_runs_in_lanes(op);
    const int64_t pixels = cairn_box_pixels(shares->box);
    const int64_t slab = self->slab = is_depthwise ? cairn_depthwise_columns(op, shares->columns)
                                                   : cairn_slab_columns(op, shares->columns);
    self->op = op;
    self->factors_from = -1;
    self->sizes = cairn_convolution_sizes_of(op);
    const int64_t k_size = self->sizes.inputs * self->sizes.taps;
    cairn_patches_carve(&self->patches, op, shares->box, is_depthwise ? slab : self->sizes.inputs,
                        &carver);
    self->list = cairn_carve(&carver, pixels + (is_depthwise ? k_size : 0), sizeof(cairn_pixel));
    /* An odd number of lines, so that a column's do not share cache sets. */
    self->pitch = cairn_round_up(is_depthwise ? slab : shares->columns, CAIRN_CHANNEL_BLOCK) |
                  CAIRN_CHANNEL_BLOCK;
    self->bias = cairn_carve(&carver, shares->columns + CAIRN_CHANNEL_BLOCK, sizeof(float));
    self->results = cairn_carve(&carver, pixels * self->pitch, sizeof(float));
    if (is_depthwise) {
        self->factors = cairn_carve(&carver, k_size * slab, sizeof(float));
        return carver.used;
    }
    size_t size = cairn_cpu_isa->gemm->scratch_size(CAIRN_PATH_PACKED, cairn_patch_dtype(op),
                                                    pixels, slab, k_size);
    size_t other = 0;
    if (method == CAIRN_WINOGRAD) {
        self->exact_results = cairn_carve(&carver, pixels * self->pitch, sizeof(float));
        other = cairn_cpu_isa->convolution->winograd_scratch_size(
            pixels / CAIRN_WINOGRAD_SIDE / CAIRN_WINOGRAD_SIDE, self->sizes.inputs);
    } else if (self->sizes.taps == 1) {
        other = cairn_cpu_isa->gemm->scratch_size(CAIRN_PATH_PACKED, cairn_patch_dtype(op), slab,
                                                  pixels, k_size);
    }
    self->kernel_scratch = cairn_carve(&carver, 1, size > other ? size : other);
    return carver.used;
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static int64_t pool_tasks(const cairn_convolution_shares *shares) {
    return shares->is_shared ? cairn_min(shares->tasks, INT32_MAX) : 1;
}

static size_t prepare(const cairn_op *op, void *launch) {
    config *chosen = launch;
    task unused;
    chosen->shares = cairn_share_convolution(op);
    chosen->scratch = carve_scratch(&unused, op, &chosen->shares, (cairn_carver){0});
    return chosen->scratch * (size_t)cairn_thread_pool_workers(pool_tasks(&chosen->shares));
}

static bool has_bias(const task *self) {
    return cairn_op_has(self->op, CAIRN_MATMUL_BIAS);
}

/* The width of the packed strip that the task has only a part of, or 0. */
static int64_t shared_strip_width(const task *self) {
    if (!cairn_op_tensor(self->op, CAIRN_MATMUL_B)->buffer->is_packed)
        return 0;
    const int64_t strip = cairn_strip_columns();
    const int64_t width =
        cairn_min(strip, output_of(self)->shape[CAIRN_CHANNEL_AXIS] - self->left / strip * strip);
    return self->columns < width ? width : 0;
}

/* A part of a strip is read as a plain matrix. */
static bool is_packed(const task *self) {
    return cairn_op_tensor(self->op, CAIRN_MATMUL_B)->buffer->is_packed &&
           !shared_strip_width(self);
}

/* The weight's columns, from so many into the task's. */
static cairn_matrix weight_from(const task *self, int64_t column) {
    const cairn_matrix weight = cairn_matrix_in(cairn_op_tensor(self->op, CAIRN_MATMUL_B), 2, 0);
    const int64_t width = shared_strip_width(self);
    if (!width)
        return cairn_matrix_from(weight, 0, self->left + column);
    const int64_t inset = self->left % cairn_strip_columns();
    char *strip = cairn_matrix_from(weight, 0, self->left - inset).data;
    return cairn_matrix_from((cairn_matrix){strip, weight.dtype, width, 1}, 0, inset + column);
}

static cairn_matrix results_in(const task *self, float *results) {
    return (cairn_matrix){(char *)results, CAIRN_FLOAT32, self->pitch, 1};
}

/* The task's part of the output, if that is a matrix of floats. */
static bool output_as_matrix(const task *self, cairn_matrix *out) {
    if (output_of(self)->dtype != CAIRN_FLOAT32 ||
        !cairn_box_as_matrix(output_of(self), &self->box, out))
        return false;
    *out = cairn_matrix_from(*out, 0, self->left);
    return true;
}

static cairn_pixel_list list_outputs(const task *self) {
    return cairn_list_pixels(self->list, output_of(self), &self->box);
}

static void write_results(const task *self, cairn_pixel_list list, int64_t column, int64_t count) {
    cairn_cpu_isa->convolution->scatter(
        self->results, self->pitch, cairn_channels_of(output_of(self), self->left + column, count),
        list);
}

/* Among all the output's pixels, the first of the box's line `h`. */
static int64_t row_number(const task *self, int64_t h) {
    const int64_t *shape = output_of(self)->shape;
    const int64_t *start = self->box.start;
    return ((start[0] * shape[1] + start[1]) * shape[2] + start[2] + h) * shape[3] + start[3];
}

/* A box is consecutive pixels, unless it is Winograd's squares from part of a very wide row. */
static void run_epilogue(const task *self, cairn_epilogue *epilogue) {
    const int64_t *size = self->box.size;
    int64_t runs = size[3] < output_of(self)->shape[3] ? size[2] : 1;
    for (int64_t h = 0; h < runs; h++)
        cairn_epilogue_run(epilogue, row_number(self, h), self->left, self->pixels / runs,
                           self->columns);
}

static cairn_gemm gemm_of(const task *self, int64_t column, cairn_matrix out) {
    return (cairn_gemm){.rows = self->pixels,
                        .columns = cairn_slab_columns(self->op, self->columns),
                        .k_size = self->sizes.inputs * self->sizes.taps,
                        .a = {.data = (char *)self->results, .dtype = cairn_patch_dtype(self->op)},
                        .b = weight_from(self, column),
                        .out = cairn_matrix_from(out, 0, column),
                        .bias = {(char *)(self->bias + column), CAIRN_FLOAT32, 0, 1},
                        .alpha = 1,
                        .beta = has_bias(self),
                        .b_is_packed = is_packed(self)};
}

/* With one tap and planes of channels on both sides, the weight multiplies the input from the left,
 * and nothing is transposed. */
static bool multiplies_planes(const task *self, cairn_matrix input, cairn_matrix out) {
    return input.row_stride == 1 && out.row_stride == 1 && !is_packed(self) &&
           self->pixels >= 2 * (int64_t)cairn_cpu_isa->lanes;
}

static void run_gemms(task *self, cairn_epilogue *epilogue) {
    cairn_matrix input;
    cairn_matrix out;
    const bool is_plain = cairn_patches_as_matrix(self->op, &self->box, &input);
    const bool is_matrix = output_as_matrix(self, &out);
    const bool is_swapped = is_plain && is_matrix && multiplies_planes(self, input, out);
    const bool is_direct = is_swapped || (is_matrix && out.column_stride == 1);
    const bool finishes = is_direct && self->sizes.groups == 1;
    cairn_epilogue_corner corner = {epilogue, row_number(self, 0), self->left, is_swapped};
    if (!is_plain)
        cairn_patches_enter(&self->patches, &self->box, self->sizes.inputs);
    for (int64_t column = 0; column < self->columns; column += self->sizes.outputs) {
        int64_t first = (self->left + column) / self->sizes.outputs * self->sizes.inputs;
        cairn_gemm gemm = gemm_of(self, column, is_direct ? out : results_in(self, self->results));
        cairn_indirect_matrix patches;
        if (is_plain) {
            gemm.a = cairn_matrix_from(input, 0, first);
        } else {
            patches = cairn_patches_read(&self->patches, first, self->sizes.inputs);
            gemm.indirect = &patches;
        }
        if (is_swapped)
            gemm = cairn_gemm_transposed(&gemm);
        if (finishes)
            cairn_epilogue_attach(&corner, &gemm);
        cairn_cpu_isa->gemm->multiply(CAIRN_PATH_PACKED, &gemm, self->kernel_scratch);
    }
    if (!is_direct)
        write_results(self, list_outputs(self), 0, self->columns);
    if (!finishes)
        run_epilogue(self, epilogue);
}

/* Convolves a part of the task's box. Unless that is all of it, the output has rows of floats. */
static void run_lanes(task *self, const cairn_box *part, bool is_direct) {
    const cairn_tensor *weight = cairn_op_tensor(self->op, CAIRN_MATMUL_B);
    if (cairn_box_pixels(part->size) == 0)
        return;
    const cairn_pixel_list outputs = cairn_list_pixels(self->list, output_of(self), part);
    const cairn_pixel_list taps = {self->list + self->pixels,
                                   self->sizes.inputs * self->sizes.taps};
    for (int64_t tap = 0; tap < taps.count; tap++)
        /* NOLINTNEXTLINE(*NullDereference): only a carver that measures gives NULL */
        taps.pixels[tap] = (cairn_pixel){tap * weight->strides[0], tap};
    cairn_patches_enter(&self->patches, part, self->sizes.inputs);
    for (int64_t column = 0; column < self->columns; column += self->slab) {
        const int64_t left = self->left + column;
        const int64_t count = cairn_min(self->slab, self->columns - column);
        if (self->factors_from != left)
            cairn_cpu_isa->convolution->gather(self->factors, self->slab,
                                               cairn_channels_of(weight, left, count), taps);
        self->factors_from = left;
        cairn_cpu_isa->convolution->depthwise(&(cairn_depthwise){
            .x = cairn_patches_read(&self->patches, left, count),
            .rows = outputs.count,
            .k_size = taps.count,
            .channels = count,
            .group = self->sizes.inputs,
            .factors = self->factors,
            .factor_pitch = self->slab,
            .addend = has_bias(self) ? self->bias + column : NULL,
            .to = is_direct ? (float *)cairn_channels_of(output_of(self), left, count).data
                            : self->results,
            .to_pitch = self->pitch,
            .places = is_direct ? outputs.pixels : NULL});
        if (!is_direct)
            write_results(self, outputs, column, count);
    }
}

/* Where most of the box can be read in place, only the borders round that part are staged. */
static void run_depthwise(task *self) {
    const cairn_tensor *out = output_of(self);
    const bool is_direct = out->dtype == CAIRN_FLOAT32 && out->strides[CAIRN_CHANNEL_AXIS] == 1;
    const cairn_box interior = cairn_patches_interior(self->op, self->box);
    if (!is_direct || !cairn_lanes_read_in_place(self->op) || self->columns > self->slab ||
        4 * cairn_box_pixels(interior.size) < 3 * self->pixels) {
        run_lanes(self, &self->box, is_direct);
        return;
    }
    run_lanes(self, &interior, true);
    cairn_box rest = self->box;
    for (int axis = 1; axis < CAIRN_CHANNEL_AXIS; axis++) {
        cairn_box before = rest;
        cairn_box after = rest;
        before.size[axis] = interior.start[axis] - rest.start[axis];
        after.start[axis] = interior.start[axis] + interior.size[axis];
        after.size[axis] -= before.size[axis] + interior.size[axis];
        run_lanes(self, &before, true);
        run_lanes(self, &after, true);
        rest.start[axis] = interior.start[axis];
        rest.size[axis] = interior.size[axis];
    }
}

/* Winograd's method spreads an infinity or a NaN over its square, as NaN. So each result that is
 * not finite gives way to the direct method's. */
static void mend_results(task *self) {
    cairn_patches_enter(&self->patches, &self->box, self->sizes.inputs);
    cairn_indirect_matrix patches = cairn_patches_read(&self->patches, 0, self->sizes.inputs);
    cairn_gemm gemm = gemm_of(self, 0, results_in(self, self->exact_results));
    gemm.indirect = &patches;
    cairn_cpu_isa->gemm->multiply(CAIRN_PATH_PACKED, &gemm, self->kernel_scratch);
    for (int64_t pixel = 0; pixel < self->pixels; pixel++)
        for (int64_t i = pixel * self->pitch; i < pixel * self->pitch + self->columns; i++)
            self->results[i] =
                isfinite(self->results[i]) ? self->results[i] : self->exact_results[i];
}

static void run_winograd(task *self) {
    const int64_t *size = self->box.size;
    cairn_box squares = self->box;
    for (int axis = 2; axis < CAIRN_CHANNEL_AXIS; axis++)
        squares.size[axis] = cairn_round_up(size[axis], CAIRN_WINOGRAD_SIDE);
    cairn_patches_enter(&self->patches, &squares, 0);
    cairn_winograd work = {.staged = cairn_patches_read(&self->patches, 0, self->sizes.inputs).data,
                           .pitch = self->patches.pitch,
                           .channels = self->sizes.inputs,
                           .images = size[0] * size[1],
                           .height = size[2],
                           .width = size[3],
                           .weight = weight_from(self, 0),
                           .taps_are_inner = self->op->convolution.taps_are_inner,
                           .is_packed = is_packed(self),
                           .is_part_of_strip = shared_strip_width(self) > 0,
                           .columns = self->columns,
                           .bias = has_bias(self) ? self->bias : NULL,
                           .to = self->results,
                           .to_pitch = self->pitch};
    if (!cairn_cpu_isa->convolution->winograd(&work, self->kernel_scratch))
        mend_results(self);
    write_results(self, list_outputs(self), 0, self->columns);
}

static void run_share(task *self, job *shared, int64_t index) {
    const cairn_convolution_shares *shares = &shared->config->shares;
    const cairn_convolution_method method = self->op->convolution.method;
    const int64_t *shape = output_of(self)->shape;
    self->box = cairn_box_at(shape, shares->box, index / shares->column_blocks);
    self->pixels = cairn_box_pixels(self->box.size);
    self->left = index % shares->column_blocks * shares->columns;
    self->columns = cairn_min(shares->columns, shape[CAIRN_CHANNEL_AXIS] - self->left);
    if (has_bias(self)) {
        cairn_channels bias = cairn_channels_of(cairn_op_tensor(self->op, CAIRN_MATMUL_BIAS),
                                                self->left, self->columns);
        cairn_grid run = cairn_run_of(bias.count, bias.stride);
        cairn_cpu_isa->transfers->load[bias.dtype](self->bias, bias.data, &run);
    }
    if (method == CAIRN_IMPLICIT_GEMM && !cairn_runs_in_lanes(self->op)) {
        run_gemms(self, &shared->epilogue);
        return;
    }
    (method == CAIRN_WINOGRAD ? run_winograd : run_depthwise)(self);
    run_epilogue(self, &shared->epilogue);
}

static void run_task(void *context, int64_t index, int worker) {
    job *shared = context;
    const config *chosen = shared->config;
    task self;
    carve_scratch(&self, shared->op, &chosen->shares,
                  (cairn_carver){shared->workspace + (size_t)worker * chosen->scratch, 0});
    int64_t end = cairn_task_start(chosen->shares.tasks, index + 1, shared->tasks);
    for (int64_t i = cairn_task_start(chosen->shares.tasks, index, shared->tasks); i < end; i++)
        run_share(&self, shared, i);
}

static cairn_status run_with_epilogue(const cairn_op *op, const void *launch, void *workspace,
                                      const cairn_job *epilogue) {
    job shared;
    shared.op = op;
    shared.config = launch;
    shared.tasks = pool_tasks(&shared.config->shares);
    shared.workspace = workspace;
    cairn_epilogue_begin(&shared.epilogue, epilogue);
    cairn_thread_pool_run(shared.tasks, run_task, &shared);
    return cairn_epilogue_end(&shared.epilogue, op);
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    return run_with_epilogue(op, launch, workspace, NULL);
}

static int packed_word_size(const cairn_op *op, const void *launch) {
    (void)launch;
    if (cairn_runs_in_lanes(op) || cairn_convolution_sizes_of(op).groups > 1)
        return 0;
    int64_t bytes = cairn_dtype_bytes(cairn_op_tensor(op, CAIRN_MATMUL_B)->dtype);
    return (int)(bytes * cairn_cpu_isa->gemm->depth(cairn_patch_dtype(op)));
}

/* Where each channel is a plane, even a few pixels touch a page of each. So one sweep copies the
 * tile's inputs together, some channels at a time, and the next convolves that copy. */
enum { COPYING, CONVOLVING };

static cairn_op op_on_copy(const cairn_op *op, cairn_buffer *copy,
                           cairn_operand operands[CAIRN_MATMUL_OPERANDS]) {
    cairn_op other = *op;
    other.operands = memcpy(operands, op->operands, CAIRN_MATMUL_OPERANDS * sizeof *operands);
    cairn_tensor *input = &operands[CAIRN_MATMUL_A].tensor;
    *input =
        cairn_view_dense(CAIRN_FLOAT32, input->rank, cairn_op_tensor(op, CAIRN_MATMUL_A)->shape);
    input->buffer = copy;
    return other;
}

static void plan_split(const cairn_job *whole, cairn_split *out) {
    const uint32_t input = 1U << CAIRN_MATMUL_A;
    *out = (cairn_split){.unit = 1,
                         .partials =
                             (size_t)cairn_view_count(cairn_op_tensor(&whole->op, CAIRN_MATMUL_A)) *
                             sizeof(float),
                         .workspace = whole->workspace,
                         .sweep_count = 2,
                         .sweeps = {[COPYING] = {input, false}, [CONVOLVING] = {~input, true}}};
}

static cairn_status run_split(const cairn_job *whole, cairn_split_range range, void *partials,
                              void *workspace) {
    const cairn_tensor *input = cairn_op_tensor(&whole->op, CAIRN_MATMUL_A);
    if (range.sweep == CONVOLVING) {
        cairn_operand operands[CAIRN_MATMUL_OPERANDS];
        cairn_op op = op_on_copy(&whole->op, &(cairn_buffer){.data = partials}, operands);
        return run(&op, whole->launch, workspace);
    }
    const int64_t *shape = input->shape;
    const int64_t *strides = input->strides;
    const cairn_channels from = cairn_channels_of(input, range.first, range.count);
    const cairn_grid grid = {shape[3], range.count, strides[3], from.stride, shape[4]};
    for (int64_t row = 0; shape[3] > 0 && row < shape[0] * shape[1] * shape[2]; row++) {
        int64_t place = row / shape[2] / shape[1] * strides[0] +
                        row / shape[2] % shape[1] * strides[1] + row % shape[2] * strides[2];
        cairn_cpu_isa->transfers->load[from.dtype](
            (float *)partials + row * shape[3] * shape[4] + range.first,
            from.data + place * cairn_dtype_bytes(from.dtype), &grid);
    }
    return CAIRN_OK;
}

const cairn_executor cairn_convolution_executor = {.launch_size = launch_size,
                                                   .prepare = prepare,
                                                   .run = run,
                                                   .run_with_epilogue = run_with_epilogue,
                                                   .packed_word_size = packed_word_size,
                                                   .plan_split = plan_split,
                                                   .run_split = run_split};
