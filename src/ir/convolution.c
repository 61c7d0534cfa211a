#include "ir/convolution.h"

#include "ir/iteration.h"
#include "ir/validate.h"

enum { OUT = CAIRN_MATMUL_OUT, INPUT = CAIRN_MATMUL_A, SECOND = CAIRN_MATMUL_B };

/* Among a weight gradient's iteration axes. */
enum { FIRST_BOX_AXIS = 2 };

static int64_t tap_count(const cairn_op *op) {
    const cairn_window *windows = op->convolution.windows;
    return windows[0].taps * windows[1].taps * windows[2].taps;
}

static int64_t channels_of(const cairn_op *op, int operand) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    return view->shape[view->rank - 1];
}

static int64_t inputs_per_group(const cairn_op *op) {
    const cairn_tensor *out = cairn_op_tensor(op, OUT);
    return out->rank == CAIRN_IMAGE_RANK ? cairn_op_tensor(op, SECOND)->shape[0] / tap_count(op)
                                         : out->shape[0];
}

cairn_convolution_sizes cairn_convolution_sizes_of(const cairn_op *op) {
    int64_t inputs = inputs_per_group(op);
    int64_t groups = channels_of(op, INPUT) / inputs;
    return (cairn_convolution_sizes){groups, inputs, channels_of(op, OUT) / groups, tap_count(op)};
}

void cairn_fit_box(const int64_t *shape, int64_t pixels, int64_t box[CAIRN_CHANNEL_AXIS]) {
    for (int axis = CAIRN_CHANNEL_AXIS - 1; axis >= 0; axis--) {
        box[axis] = cairn_ceil_div(shape[axis], cairn_ceil_div(shape[axis], cairn_max(pixels, 1)));
        pixels /= shape[axis];
    }
}

bool cairn_suits_winograd(const cairn_op *op) {
    const cairn_window *windows = op->convolution.windows;
    bool suits = cairn_convolution_sizes_of(op).groups == 1 && windows[0].taps == 1;
    for (int axis = 1; axis < CAIRN_SPATIAL_AXES; axis++)
        suits &= windows[axis].taps == 3 && windows[axis].stride * windows[axis].dilation == 1;
    return suits;
}

static bool suits_method(const cairn_op *op) {
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    if (op->convolution.method == CAIRN_DEPTHWISE)
        return sizes.inputs == 1 && sizes.outputs == 1;
    return op->convolution.method == CAIRN_IMPLICIT_GEMM || cairn_suits_winograd(op);
}

/* `image` is the operand that has the output's pixels. */
static cairn_status validate_images(const cairn_op *op, int image) {
    const cairn_tensor *input = cairn_op_tensor(op, INPUT);
    const cairn_tensor *out = cairn_op_tensor(op, image);
    CAIRN_TRY(cairn_check_factor(op->name, input->dtype));
    for (int i = 0; i < op->operand_count; i++)
        CAIRN_REQUIRE(!cairn_op_has(op, i) || cairn_op_tensor(op, i)->dtype == input->dtype,
                      "%s: the tensors should have one dtype", op->name);
    CAIRN_REQUIRE(input->rank == CAIRN_IMAGE_RANK && out->rank == CAIRN_IMAGE_RANK &&
                      input->shape[0] == out->shape[0] && cairn_view_count(out) > 0 &&
                      tap_count(op) > 0 && inputs_per_group(op) > 0 && channels_of(op, INPUT) > 0 &&
                      channels_of(op, INPUT) % inputs_per_group(op) == 0 &&
                      channels_of(op, image) % cairn_convolution_sizes_of(op).groups == 0 &&
                      suits_method(op),
                  "%s: the shapes %s and %s do not fit the weight", op->name, CAIRN_SHAPE_OF(input),
                  CAIRN_SHAPE_OF(out));
    return CAIRN_OK;
}

cairn_status cairn_validate_convolution(const cairn_op *op) {
    CAIRN_TRY(validate_images(op, OUT));
    cairn_dtype dtype = cairn_op_tensor(op, OUT)->dtype;
    const int64_t weight[] = {inputs_per_group(op) * tap_count(op), channels_of(op, OUT)};
    if (cairn_op_has(op, CAIRN_MATMUL_BIAS))
        CAIRN_TRY(cairn_require_like(op, "the bias", CAIRN_MATMUL_BIAS, dtype, 1, &weight[1]));
    return cairn_require_like(op, "the weight", SECOND, dtype, 2, weight);
}

cairn_status cairn_validate_weight_gradient(const cairn_op *op) {
    CAIRN_TRY(validate_images(op, SECOND));
    const int64_t weight[] = {inputs_per_group(op), tap_count(op), channels_of(op, SECOND)};
    return cairn_require_like(op, "the gradient", OUT, cairn_op_tensor(op, INPUT)->dtype, 3,
                              weight);
}

/* With several groups, a cut falls between two of them, and divides the input's channels too. */
static void add_output_channels(cairn_iteration_space *space, const cairn_op *op) {
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    cairn_iteration_axis *axis = cairn_add_axis(space, channels_of(op, OUT), CAIRN_AXIS_PARALLEL);
    for (int i = 0; i < op->operand_count; i++)
        if (i != INPUT)
            cairn_follow_axis(axis, op, i, cairn_op_tensor(op, i)->rank - 1);
    if (sizes.groups > 1) {
        axis->unit = sizes.outputs;
        axis->maps[INPUT] = (cairn_index_map){CAIRN_CHANNEL_AXIS, sizes.inputs, sizes.outputs};
    }
}

static cairn_iteration_axis *add_input_channels(cairn_iteration_space *space, const cairn_op *op,
                                                cairn_axis_kind kind) {
    cairn_convolution_sizes sizes = cairn_convolution_sizes_of(op);
    if (sizes.groups > 1)
        return cairn_add_axis(space, sizes.inputs, CAIRN_AXIS_WHOLE);
    cairn_iteration_axis *axis = cairn_add_axis(space, sizes.inputs, kind);
    cairn_follow_axis(axis, op, INPUT, CAIRN_CHANNEL_AXIS);
    return axis;
}

static void narrow_input(cairn_op *tile, const cairn_op *whole, const int64_t *starts,
                         const int64_t *sizes) {
    const cairn_window single = {1, 1, 1, 0};
    cairn_tensor *input = &tile->operands[INPUT].tensor;
    cairn_narrow_to_window(input, 0, single, starts[0], sizes[0]);
    for (int axis = 1; axis < CAIRN_CHANNEL_AXIS; axis++)
        tile->convolution.windows[axis - 1] = cairn_narrow_to_window(
            input, axis, whole->convolution.windows[axis - 1], starts[axis], sizes[axis]);
}

/* The output's axes, and the input's channels. */
void cairn_iterate_convolution(const cairn_op *op, cairn_iteration_space *space) {
    for (int own = 0; own < CAIRN_CHANNEL_AXIS; own++) {
        cairn_iteration_axis *axis =
            cairn_add_axis(space, cairn_op_tensor(op, OUT)->shape[own], CAIRN_AXIS_PARALLEL);
        cairn_follow_axis(axis, op, OUT, own);
        if (op->convolution.method == CAIRN_WINOGRAD && own >= 2)
            axis->unit = CAIRN_WINOGRAD_SIDE;
    }
    add_output_channels(space, op);
    add_input_channels(space, op, CAIRN_AXIS_REDUCED);
    space->narrow = narrow_input;
}

static void narrow_to_boxes(cairn_op *tile, const cairn_op *whole, const int64_t *starts,
                            const int64_t *sizes) {
    cairn_tensor *grad = &tile->operands[SECOND].tensor;
    int64_t firsts[CAIRN_CHANNEL_AXIS];
    for (int axis = 0; axis < CAIRN_CHANNEL_AXIS; axis++) {
        int64_t side = whole->convolution.box[axis];
        firsts[axis] = starts[FIRST_BOX_AXIS + axis] * side;
        grad->offset += firsts[axis] * grad->strides[axis];
        grad->shape[axis] =
            cairn_min(sizes[FIRST_BOX_AXIS + axis] * side, grad->shape[axis] - firsts[axis]);
    }
    narrow_input(tile, whole, firsts, grad->shape);
}

/* The channels in and out, and the boxes of pixels. */
void cairn_iterate_weight_gradient(const cairn_op *op, cairn_iteration_space *space) {
    cairn_follow_axis(add_input_channels(space, op, CAIRN_AXIS_PARALLEL), op, OUT, 0);
    add_output_channels(space, op);
    for (int axis = 0; axis < CAIRN_CHANNEL_AXIS; axis++)
        cairn_add_axis(
            space,
            cairn_ceil_div(cairn_op_tensor(op, SECOND)->shape[axis], op->convolution.box[axis]),
            CAIRN_AXIS_REDUCED);
    space->narrow = narrow_to_boxes;
}
