/* Runs a resample op. It lists the taps along each axis, and then threads share the units of work:
 * each is a box of written pixels, in some channels of one sample. */
#include "cpu/executor.h"
#include "cpu/simd/isa.h"
#include "cpu/simd/resampling.h"
#include "cpu/thread_pool.h"
#include "ir/resampling.h"

enum { OUT = CAIRN_RESAMPLE_OUT, SOURCE = CAIRN_RESAMPLE_SOURCE, INDICES = CAIRN_RESAMPLE_INDICES };

/* What a unit should touch. This stays in L2, and has few rows that its neighbours read too. */
enum { BOX_BYTES = 128 << 10 };

typedef struct config {
    cairn_tap_combiner combiner;
    bool is_staged[CAIRN_RESAMPLE_OPERANDS];
    int64_t samples, channels, unit_channels;
    int64_t box[CAIRN_SPATIAL_AXES];
    int64_t reach[CAIRN_SPATIAL_AXES]; /* the most that a box reads */
    int64_t units, tasks;
    size_t tables_size, staging_size; /* the second for each worker */
} config;

typedef struct job {
    const cairn_op *op;
    const config *config;
    const cairn_taps *taps[CAIRN_SPATIAL_AXES];
    char *staging;
} job;

static cairn_tap_combiner choose_combiner(const cairn_op *op) {
    const cairn_resample_attributes *resample = &op->resample;
    if (resample->filter == CAIRN_FILTER_MAX)
        return resample->is_backward       ? CAIRN_TAPS_SUM_OF_PICKS
               : cairn_op_has(op, INDICES) ? CAIRN_TAPS_MAX_AND_INDEX
                                           : CAIRN_TAPS_MAX;
    bool shares =
        resample->filter == CAIRN_FILTER_AVERAGE && resample->is_backward && resample->divisor == 0;
    return shares || cairn_filter_blends(resample->filter) ? CAIRN_TAPS_WEIGHTED_SUM
                                                           : CAIRN_TAPS_SUM;
}

static int64_t length_of(const cairn_op *op, int operand, int axis) {
    return cairn_op_tensor(op, operand)->shape[1 + axis];
}

static int64_t most_weights(const cairn_op *op, int axis) {
    if (choose_combiner(op) != CAIRN_TAPS_WEIGHTED_SUM)
        return 0;
    return length_of(op, op->resample.is_backward ? SOURCE : OUT, axis) *
           (cairn_filter_blends(op->resample.filter) ? CAIRN_MAX_INTERPOLATED_TAPS : 1);
}

static void list_forward_taps(cairn_taps *taps, float *weights, const cairn_op *op, int axis) {
    const cairn_resample_attributes *resample = &op->resample;
    const cairn_resampled_axis *own = &resample->axes[axis];
    for (int64_t i = 0; i < length_of(op, OUT, axis); i++) {
        int64_t output = own->out_start + i;
        cairn_interval inputs = cairn_inputs_of(resample, axis, output, weights);
        int64_t count = inputs.end - inputs.begin;
        if (own->window.dilation > 1 && count > 0) {
            int64_t origin = output * own->window.stride - own->window.padding;
            int64_t first = origin + cairn_round_up(inputs.begin - origin, own->window.dilation);
            count = cairn_ceil_div(inputs.end - first, own->window.dilation);
            inputs.begin = cairn_min(first, CAIRN_MAX_PIXELS);
        }
        taps[i] = (cairn_taps){(int32_t)inputs.begin, (int32_t)count, {.divisor = 1}};
        if (cairn_filter_blends(resample->filter)) {
            taps[i].weights = weights;
            weights += CAIRN_MAX_INTERPOLATED_TAPS;
        } else if (resample->filter == CAIRN_FILTER_AVERAGE && resample->divisor == 0) {
            taps[i].divisor = (float)cairn_window_count(resample, axis, output);
        }
    }
}

/* A dilated window counts as if it had no holes, since its index cannot name a pixel in one. */
static void list_backward_taps(cairn_taps *taps, float *weights, const cairn_op *op, int axis) {
    const cairn_resample_attributes *resample = &op->resample;
    const cairn_resampled_axis *own = &resample->axes[axis];
    bool blends = cairn_filter_blends(resample->filter);
    bool shares = !blends && choose_combiner(op) == CAIRN_TAPS_WEIGHTED_SUM;
    int64_t limit = own->source_start + length_of(op, SOURCE, axis);
    for (int64_t output = own->source_start; shares && output < limit; output++)
        weights[output - own->source_start] = 1 / (float)cairn_window_count(resample, axis, output);
    int64_t begin = own->source_start;
    int64_t end = begin;
    for (int64_t i = 0; i < length_of(op, OUT, axis); i++) {
        int64_t input = own->out_start + i;
        while (end < limit && cairn_inputs_of(resample, axis, end, NULL).begin <= input)
            end++;
        while (begin < end && cairn_inputs_of(resample, axis, begin, NULL).end <= input)
            begin++;
        taps[i] = (cairn_taps){(int32_t)begin, (int32_t)(end - begin), {.divisor = 1}};
        if (shares || blends)
            taps[i].weights = shares ? weights + (begin - own->source_start) : weights;
        for (int64_t output = begin; blends && output < end; output++) {
            float of_output[CAIRN_MAX_INTERPOLATED_TAPS];
            int64_t first = cairn_inputs_of(resample, axis, output, of_output).begin;
            *weights++ = of_output[input - first];
        }
    }
}

static size_t table_size(const cairn_op *op, int axis) {
    return (size_t)cairn_round_up(length_of(op, OUT, axis) * (int64_t)sizeof(cairn_taps) +
                                      most_weights(op, axis) * (int64_t)sizeof(float),
                                  CAIRN_CACHE_LINE);
}

static const cairn_taps *list_taps(void *table, const cairn_op *op, int axis) {
    cairn_taps *taps = table;
    int64_t length = length_of(op, OUT, axis);
    (op->resample.is_backward ? list_backward_taps
                              : list_forward_taps)(taps, (float *)(taps + length), op, axis);
    for (int64_t i = 0; op->resample.divisor != 0 && axis == 0 && i < length; i++)
        taps[i].divisor = (float)op->resample.divisor;
    return taps;
}

static int64_t most_read(const cairn_op *op, int axis, int64_t box) {
    int64_t start = op->resample.axes[axis].out_start;
    int64_t end = start + length_of(op, OUT, axis);
    int64_t most = 0;
    for (; start < end; start += box) {
        cairn_interval read = cairn_source_of(&op->resample, axis,
                                              (cairn_interval){start, cairn_min(start + box, end)});
        most = cairn_max(most, read.end - read.begin);
    }
    return most;
}

/* An operand's floats in one unit, in whole cache lines. */
static int64_t unit_floats(const cairn_op *op, const config *self, int operand) {
    if (!cairn_op_has(op, operand))
        return 0;
    const int64_t *sizes = op->operands[operand].access == CAIRN_WRITE ? self->box : self->reach;
    return cairn_round_up(cairn_shape_count(CAIRN_SPATIAL_AXES, sizes) * self->unit_channels,
                          CAIRN_CACHE_LINE / sizeof(float));
}

static double unit_bytes(const cairn_op *op, const config *self) {
    double floats = 0;
    for (int i = 0; i < CAIRN_RESAMPLE_OPERANDS; i++)
        floats += (double)unit_floats(op, self, i);
    return floats * sizeof(float);
}

/* Halves the outermost axis that it pays to. Once a box is about as small as a window, its halves
 * would only read the same pixels twice. */
static bool halve_box(const cairn_op *op, config *self) {
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++) {
        if (self->box[axis] == 1)
            continue;
        config half = *self;
        half.box[axis] = cairn_ceil_div(self->box[axis], 2);
        half.reach[axis] = most_read(op, axis, half.box[axis]);
        if (unit_bytes(op, &half) <= 0.75 * unit_bytes(op, self)) {
            *self = half;
            return true;
        }
    }
    return false;
}

static bool has_contiguous_channels(const cairn_tensor *image) {
    return image->strides[CAIRN_CHANNEL_AXIS] == 1 || image->shape[CAIRN_CHANNEL_AXIS] == 1;
}

/* Where the samples' planes follow each other, they count as one sample's, which fills lanes. */
static void choose_channels(const cairn_op *op, config *self) {
    const cairn_tensor *out = cairn_op_tensor(op, OUT);
    self->samples = out->shape[0];
    self->channels = out->shape[CAIRN_CHANNEL_AXIS];
    bool joins = self->samples > 1;
    for (int i = 0; i < CAIRN_RESAMPLE_OPERANDS; i++) {
        const int64_t *strides = cairn_op_tensor(op, i)->strides;
        joins &= self->channels == 1 || strides[0] == self->channels * strides[CAIRN_CHANNEL_AXIS];
    }
    int64_t vectors = CAIRN_RESAMPLED_VECTORS;
    bool stages = false;
    for (int i = 0; i < CAIRN_RESAMPLE_OPERANDS; i++) {
        const cairn_tensor *image = cairn_op_tensor(op, i);
        bool is_planar = cairn_op_has(op, i) && (joins || !has_contiguous_channels(image));
        self->is_staged[i] = is_planar || (cairn_op_has(op, i) && image->dtype != CAIRN_FLOAT32);
        stages |= self->is_staged[i];
        vectors = is_planar ? 1 : vectors;
    }
    if (joins) {
        self->channels *= self->samples;
        self->samples = 1;
    }
    self->unit_channels =
        stages ? cairn_min(self->channels, vectors * cairn_cpu_isa->lanes) : self->channels;
}

static size_t launch_size(const cairn_op *op) {
    (void)op;
    return sizeof(config);
}

static size_t prepare(const cairn_op *op, void *launch) {
    config *self = launch;
    *self = (config){.combiner = choose_combiner(op)};
    choose_channels(op, self);
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++) {
        self->box[axis] = length_of(op, OUT, axis);
        self->reach[axis] = most_read(op, axis, self->box[axis]);
        self->tables_size += table_size(op, axis);
    }
    while (unit_bytes(op, self) > BOX_BYTES && halve_box(op, self)) {
    }
    self->units = self->samples * cairn_ceil_div(self->channels, self->unit_channels);
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++)
        self->units *= cairn_ceil_div(length_of(op, OUT, axis), self->box[axis]);
    for (int i = 0; i < CAIRN_RESAMPLE_OPERANDS; i++)
        self->staging_size +=
            self->is_staged[i] ? (size_t)unit_floats(op, self, i) * sizeof(float) : 0;
    const double nanoseconds_per_byte = 0.06;
    self->tasks = cairn_thread_pool_task_count(
        self->units, (double)self->units * unit_bytes(op, self) * nanoseconds_per_byte);
    return self->tables_size + (size_t)cairn_thread_pool_workers(self->tasks) * self->staging_size;
}

static cairn_pixels pixels_of(const cairn_op *op, int operand, int64_t sample, int64_t channel) {
    const cairn_tensor *image = cairn_op_tensor(op, operand);
    cairn_pixels pixels = {.data = cairn_view_data(image), .dtype = image->dtype};
    /* With one channel, any others are those of later samples. */
    pixels.channel_stride =
        image->strides[image->shape[CAIRN_CHANNEL_AXIS] == 1 ? 0 : CAIRN_CHANNEL_AXIS];
    pixels.origin = sample * image->strides[0] + channel * pixels.channel_stride;
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++) {
        const cairn_resampled_axis *own = &op->resample.axes[axis];
        bool is_written = op->operands[operand].access == CAIRN_WRITE;
        pixels.strides[axis] = image->strides[1 + axis];
        pixels.origin -= (is_written ? own->out_start : own->source_start) * pixels.strides[axis];
    }
    return pixels;
}

static cairn_pixels staged_pixels(char *staging, const cairn_pixel_box *box, int64_t channels) {
    cairn_pixels pixels = {.data = staging, .dtype = CAIRN_FLOAT32, .channel_stride = 1};
    int64_t stride = channels;
    for (int axis = CAIRN_SPATIAL_AXES - 1; axis >= 0; stride *= box->size[axis--]) {
        pixels.strides[axis] = stride;
        pixels.origin -= box->start[axis] * stride;
    }
    return pixels;
}

/* Fills in where the unit's box lies, from its number within a sample. */
static void locate_box(const job *shared, int64_t number, cairn_resampled_box *box,
                       cairn_pixel_box *read) {
    const cairn_resample_attributes *resample = &shared->op->resample;
    for (int axis = CAIRN_SPATIAL_AXES - 1; axis >= 0; axis--) {
        int64_t length = length_of(shared->op, OUT, axis);
        int64_t step = shared->config->box[axis];
        int64_t first = number % cairn_ceil_div(length, step) * step;
        number /= cairn_ceil_div(length, step);
        int64_t start = box->written.start[axis] = resample->axes[axis].out_start + first;
        int64_t size = box->written.size[axis] = cairn_min(step, length - first);
        box->taps[axis] = shared->taps[axis] + first;
        box->dilations[axis] = cairn_max(resample->axes[axis].window.dilation, 1);
        cairn_interval source =
            cairn_source_of(resample, axis, (cairn_interval){start, start + size});
        read->start[axis] = source.begin;
        read->size[axis] = source.end - source.begin;
    }
}

static void run_unit(const job *shared, cairn_resampled_box *box, const cairn_pixel_box *read,
                     int64_t sample, int64_t channel, char *staging) {
    const cairn_op *op = shared->op;
    const config *self = shared->config;
    const cairn_resampling_kernels *kernels = cairn_cpu_isa->resampling;
    cairn_pixels given[CAIRN_RESAMPLE_OPERANDS];
    box->channels = cairn_min(self->unit_channels, self->channels - channel);
    for (int i = 0; i < CAIRN_RESAMPLE_OPERANDS; i++) {
        box->operands[i] = given[i] = pixels_of(op, i, sample, channel);
        if (!self->is_staged[i])
            continue;
        bool is_read = op->operands[i].access == CAIRN_READ;
        box->operands[i] = staged_pixels(staging, is_read ? read : &box->written, box->channels);
        if (is_read)
            kernels->stage((float *)staging, &given[i], read, box->channels);
        staging += (size_t)unit_floats(op, self, i) * sizeof(float);
    }
    kernels->combine[self->combiner](box);
    for (int i = 0; i < CAIRN_RESAMPLE_OPERANDS; i++)
        if (self->is_staged[i] && op->operands[i].access == CAIRN_WRITE)
            kernels->unstage((float *)box->operands[i].data, &given[i], &box->written,
                             box->channels);
}

/* Units follow memory: the boxes of a plane come together, and so do the channels of a pixel. */
static void run_task(void *context, int64_t task, int worker) {
    const job *shared = context;
    const config *self = shared->config;
    const cairn_resample_attributes *resample = &shared->op->resample;
    bool copies = !resample->is_backward && !cairn_filter_pools(resample->filter);
    cairn_resampled_box box = {.input_height = resample->axes[1].inputs,
                               .input_width = resample->axes[2].inputs,
                               .zero = copies ? -0.0F : 0.0F};
    cairn_pixel_box read = {0};
    int64_t blocks = cairn_ceil_div(self->channels, self->unit_channels);
    int64_t boxes = self->units / self->samples / blocks;
    bool is_planar = pixels_of(shared->op, SOURCE, 0, 0).channel_stride != 1;
    int64_t located = -1;
    int64_t end = cairn_task_start(self->units, task + 1, self->tasks);
    for (int64_t unit = cairn_task_start(self->units, task, self->tasks); unit < end; unit++) {
        int64_t number = (is_planar ? unit : unit / blocks) % boxes;
        int64_t block = (is_planar ? unit / boxes : unit) % blocks;
        if (number != located)
            locate_box(shared, number, &box, &read);
        located = number;
        run_unit(shared, &box, &read, unit / (boxes * blocks), block * self->unit_channels,
                 shared->staging + (size_t)worker * self->staging_size);
    }
}

static cairn_status run(const cairn_op *op, const void *launch, void *workspace) {
    job shared = {.op = op, .config = launch, .staging = workspace};
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++) {
        shared.taps[axis] = list_taps(shared.staging, op, axis);
        shared.staging += table_size(op, axis);
    }
    cairn_thread_pool_run(shared.config->tasks, run_task, &shared);
    return CAIRN_OK;
}

const cairn_executor cairn_resample_executor = {
    .launch_size = launch_size, .prepare = prepare, .run = run};
