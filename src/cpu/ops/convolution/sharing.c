#include "cpu/ops/convolution/sharing.h"

#include <math.h>

#include "cpu/thread_pool.h"

enum {
    /* A task's staged inputs and its results should stay in L2 beside a block of the weight. */
    TASK_FLOATS = 96 << 10,
    /* But fewer pixels do not repay reading the weight, and more gain nothing. */
    LEAST_PIXELS = 224,
    MOST_PIXELS = 2048,
    WINOGRAD_SQUARES = 49,
    LEAST_PIXELS_PER_THREAD = 48,
    TASK_NS = 700,
    MOST_TASKS_PER_THREAD = 8
};

static const double NS_PER_MOVED_FLOAT = 0.3;

/* What a task repeats that its neighbours do too, in the time of one product. */
typedef struct overheads {
    double per_weight, per_input;
} overheads;

static overheads overheads_of(const cairn_op *op) {
    if (op->convolution.method == CAIRN_WINOGRAD)
        return (overheads){20, 24};
    return (overheads){cairn_runs_in_lanes(op) ? 24 : 12, 6};
}

/* The most pixels for a box, or squares for Winograd's method. */
static int64_t most_cells(const cairn_op *op, int64_t columns) {
    if (op->convolution.method == CAIRN_WINOGRAD)
        return WINOGRAD_SQUARES;
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    int64_t inputs = cairn_runs_in_lanes(op) ? cairn_depthwise_columns(op, columns) : sizes.inputs;
    int64_t repeats = 1;
    for (int axis = 0; axis < CAIRN_SPATIAL_AXES; axis++)
        repeats *=
            cairn_min(op->convolution.windows[axis].stride, op->convolution.windows[axis].taps);
    int64_t pixels =
        cairn_clamp(TASK_FLOATS / (inputs * repeats + columns), LEAST_PIXELS, MOST_PIXELS);
    return cairn_clamp(CAIRN_MAX_CONVOLUTION_K / (sizes.inputs * sizes.taps), 1, pixels);
}

/* A part of a strip costs more for each column: its register tile is narrow, and its reads skip. */
static double narrowness(const cairn_op *op, int64_t columns) {
    if (op->convolution.method != CAIRN_WINOGRAD || columns >= cairn_strip_columns())
        return 1;
    return columns <= CAIRN_CHANNEL_BLOCK ? 1.5 : 1.25;
}

static double task_nanoseconds(const cairn_op *op, int64_t pixels, int64_t columns) {
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    overheads extra = overheads_of(op);
    double share = op->convolution.method == CAIRN_WINOGRAD ? 0.25 : 1;
    double weights = (double)(columns * sizes.inputs * sizes.taps) * narrowness(op, columns);
    double inputs = (double)(pixels * sizes.inputs * cairn_ceil_div(columns, sizes.outputs));
    return TASK_NS +
           cairn_product_nanoseconds(weights * (share * (double)pixels + extra.per_weight) +
                                     inputs * extra.per_input + 4.0 * (double)(pixels * columns));
}

/* Most ops give each thread a range of pixels, which it then finds in its own cache at the next op.
 * Only the smallest images go by channels instead, for their large weights' sake. A cut the other
 * way moves half of the data between cores. */
static double crossing_nanoseconds(const cairn_op *op, const cairn_convolution_shares *shares,
                                   int64_t threads) {
    const cairn_tensor *out = cairn_op_tensor(op, CAIRN_MATMUL_OUT);
    bool goes_by_pixels = cairn_box_pixels(out->shape) >= LEAST_PIXELS_PER_THREAD * threads;
    int64_t parts = goes_by_pixels ? shares->tasks / shares->column_blocks : shares->column_blocks;
    double elements =
        (double)(cairn_view_count(out) + cairn_view_count(cairn_op_tensor(op, CAIRN_MATMUL_A)));
    return parts % threads == 0 || parts > 2 * threads
               ? 0
               : elements / (double)threads * NS_PER_MOVED_FLOAT;
}

/* Whole units of columns. A Winograd task transforms all of its weights, so a small image is better
 * cut into halves or quarters of a strip than into squares. */
static int64_t round_columns(const cairn_op *op, int64_t columns) {
    int64_t unit = cairn_column_unit(op);
    while (op->convolution.method == CAIRN_WINOGRAD &&
           unit / 2 >= cairn_max(columns, CAIRN_CHANNEL_BLOCK))
        unit /= 2;
    return cairn_round_up(columns, unit);
}

/* Tries a few cuts, and keeps the one whose slowest thread should finish first. */
cairn_convolution_shares cairn_share_convolution(const cairn_op *op) {
    const int64_t *shape = cairn_op_tensor(op, CAIRN_MATMUL_OUT)->shape;
    const int64_t channels = shape[CAIRN_CHANNEL_AXIS];
    const int64_t side = op->convolution.method == CAIRN_WINOGRAD ? CAIRN_WINOGRAD_SIDE : 1;
    const int64_t cells[] = {shape[0], shape[1], cairn_ceil_div(shape[2], side),
                             cairn_ceil_div(shape[3], side)};
    const int64_t unit = round_columns(op, 1);
    cairn_convolution_shares best = {0};
    best.is_shared = cairn_thread_pool_task_count(
                         INT64_MAX, task_nanoseconds(op, cairn_box_pixels(shape), channels)) > 1;
    const int64_t threads = best.is_shared ? cairn_thread_pool_size() : 1;
    double least = INFINITY;
    for (int64_t across = 1; across <= cairn_min(cairn_ceil_div(channels, unit), 4 * threads);
         across += across < 4 ? 1 : across / 3) {
        int64_t columns = cairn_min(round_columns(op, cairn_ceil_div(channels, across)), channels);
        int64_t most = most_cells(op, columns);
        for (int64_t turns = 1; turns <= MOST_TASKS_PER_THREAD; turns *= 2) {
            cairn_convolution_shares own = {.columns = columns,
                                            .column_blocks = cairn_ceil_div(channels, columns),
                                            .is_shared = best.is_shared};
            int64_t down = cairn_ceil_div(turns * threads, own.column_blocks);
            cairn_fit_box(cells, cairn_min(most, cairn_ceil_div(cairn_box_pixels(cells), down)),
                          own.box);
            own.box[2] *= side;
            own.box[3] *= side;
            own.tasks = cairn_box_count(shape, own.box) * own.column_blocks;
            /* A thread that is late or slow holds the rest up by part of a task. */
            double time = task_nanoseconds(op, cairn_box_pixels(own.box), columns) *
                          ((double)cairn_ceil_div(own.tasks, threads) + (threads > 1 ? 0.3 : 0));
            time += crossing_nanoseconds(op, &own, threads);
            if (time < least) {
                least = time;
                best = own;
            }
        }
    }
    return best;
}
