#include "random_program.h"

enum { INPUTS = 6, MOST_MADE_BY_A_STEP = 12 };
enum { SMALL_STEPS = 60, SMALL_POINTS = 70000, LARGE_STEPS = 16, LARGE_POINTS = 1200000 };

static int roll(program *self, int sides) {
    self->dice = self->dice * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (int)((self->dice >> 33) % (uint64_t)sides);
}

#define ONE_OF(self, type, ...)                                                                    \
    ((const type[]){__VA_ARGS__})[roll(self, sizeof((type[]){__VA_ARGS__}) / sizeof(type))]

static cairn_dtype any_float(program *self) {
    return ONE_OF(self, cairn_dtype, CAIRN_FLOAT32, CAIRN_FLOAT32, CAIRN_FLOAT32, CAIRN_BFLOAT16,
                  CAIRN_FLOAT16, CAIRN_FLOAT64);
}

static cairn_dtype any_dtype(program *self) {
    return roll(self, 3) ? any_float(self) : (cairn_dtype)roll(self, CAIRN_DTYPE_COUNT);
}

static int64_t max_points(const program *self) {
    return self->is_large ? LARGE_POINTS : SMALL_POINTS;
}

/* A network is mostly convolutions and the kernels between them, which the layout pass changes. */
static bool is_network(const program *self) {
    return self->seed % 4 == 3;
}

/* Mostly a recent one, which makes chains. A large program mostly passes over small tensors. */
static cairn_tensor any_tensor(program *self) {
    int which = roll(self, 3) ? self->count - 1 - roll(self, 2) : roll(self, self->count);
    while (self->is_large && cairn_view_count(&self->live[which]) < LARGE_POINTS / 4 &&
           roll(self, 8))
        which = roll(self, self->count);
    for (int left = self->count;
         is_network(self) && left > 0 && roll(self, 16) &&
         (self->live[which].rank < 3 || cairn_view_count(&self->live[which]) < 200 ||
          self->live[which].dtype == CAIRN_FLOAT64);
         left--)
        which = left - 1;
    return self->live[which];
}

static cairn_tensor reshaped(program *self, cairn_tensor view) {
    int axis = view.rank > 0 ? roll(self, view.rank) : -1;
    int64_t factor = ONE_OF(self, int64_t, 2, 3, 4, 8);
    if (axis > 0 && view.strides[axis - 1] == view.strides[axis] * view.shape[axis]) {
        view.shape[axis] *= view.shape[axis - 1];
        view.shape[axis - 1] = 1;
    } else if (axis >= 0 && view.rank < 5 && view.shape[axis] % factor == 0) {
        view = cairn_view_unsqueezed(&view, axis);
        view.shape[axis] = factor;
        view.shape[axis + 1] /= factor;
        view.strides[axis] = view.strides[axis + 1] * view.shape[axis + 1];
    }
    return view;
}

static cairn_tensor any_view(program *self) {
    cairn_tensor view = any_tensor(self);
    while (view.rank > 0 && roll(self, 3) == 0) {
        int axis = roll(self, view.rank);
        int start = roll(self, (int)view.shape[axis]);
        int kind = roll(self, 8);
        if (kind < 3) {
            view = transposed(view, axis, roll(self, view.rank));
        } else if (kind < 6) {
            view = reshaped(self, view);
        } else if (kind == 6) {
            view = sliced(view, axis, start, 1 + roll(self, (int)view.shape[axis] - start));
        } else {
            view.offset += (view.shape[axis] - 1) * view.strides[axis];
            view.strides[axis] *= -1;
        }
    }
    return view;
}

/* Something that broadcasts to the model, if one turns up, or else the model's own mirror image. */
static cairn_tensor partner_of(program *self, cairn_tensor model) {
    for (int tries = 0; tries < 12; tries++) {
        cairn_tensor view = any_view(self);
        if (cairn_view_broadcasts_to(&view, model.rank, model.shape))
            return view;
    }
    if (model.rank > 0) {
        model.offset += (model.shape[0] - 1) * model.strides[0];
        model.strides[0] *= -1;
    }
    return model;
}

static cairn_tensor fresh(program *self, cairn_dtype dtype, int rank, const int64_t *shape) {
    assert_true(self->count < MAX_LIVE);
    cairn_tensor *made = &self->live[self->count++];
    OK(cairn_tensor_allocate(self->on, dtype, rank, shape, made));
    if (rank >= 2 && roll(self, 8) == 0) {
        made->strides[rank - 1] = shape[rank - 2];
        made->strides[rank - 2] = 1;
    }
    return *made;
}

static cairn_tensor fresh_like(program *self, const cairn_tensor *model, cairn_dtype dtype) {
    return fresh(self, dtype, model->rank, model->shape);
}

static cairn_tensor any_floats(program *self) {
    cairn_tensor view = any_view(self);
    if (cairn_dtype_is_float(view.dtype))
        return view;
    cairn_tensor copy = fresh_like(self, &view, any_float(self));
    OK(cairn_copy(self->on, &copy, &view));
    return copy;
}

static void add_map(program *self) {
    static const struct {
        cairn_function function;
        int inputs;
    } choices[] = {
        {CAIRN_NEG, 1},     {CAIRN_ABS, 1},       {CAIRN_TANH, 1},        {CAIRN_SIN, 1},
        {CAIRN_GELU, 1},    {CAIRN_RELU, 1},      {CAIRN_SIGMOID, 1},     {CAIRN_FLOOR, 1},
        {CAIRN_ADD, 2},     {CAIRN_ADD, 2},       {CAIRN_SUB, 2},         {CAIRN_MUL, 2},
        {CAIRN_MUL, 2},     {CAIRN_DIV, 2},       {CAIRN_DIV, 2},         {CAIRN_LT, 2},
        {CAIRN_MAXIMUM, 2}, {CAIRN_LERP, 3},      {CAIRN_ADD_SCALED, 3},  {CAIRN_WHERE, 3},
        {CAIRN_CLAMP, 3},   {CAIRN_EXP, 1},       {CAIRN_BITWISE_XOR, 2}, {CAIRN_HARDSWISH, 1},
        {CAIRN_ASINH, 1},   {CAIRN_LEFT_SHIFT, 2}};
    int choice = roll(self, CAIRN_LENGTH(choices));
    cairn_tensor views[3] = {any_view(self)};
    cairn_value inputs[3] = {cairn_tensor_value(&views[0])};
    for (int i = 1; i < 3; i++) {
        views[i] = partner_of(self, views[0]);
        inputs[i] = cairn_tensor_value(&views[i]);
        if (roll(self, 3) == 0)
            inputs[i] =
                cairn_real_value(ONE_OF(self, double, 1, 0, -0.0, 0.5, -4, 3, 0.1, 0x1p-20));
        else if (roll(self, 8) == 0)
            inputs[i] = cairn_integer_value(roll(self, 3));
    }
    cairn_function function = choices[choice].function;
    cairn_tensor out;
    if (cairn_map_describe(function, inputs, choices[choice].inputs, &out) != CAIRN_OK)
        return;
    cairn_tensor target = roll(self, 2) ? views[0] : partner_of(self, views[0]);
    bool in_place = roll(self, 4) == 0 && cairn_same_shape(&target, &out) &&
                    cairn_dtype_kind(target.dtype) >= cairn_dtype_kind(out.dtype);
    out = in_place ? target : fresh_like(self, &out, out.dtype);
    for (int repeats = !in_place && roll(self, 8) == 0; repeats >= 0; repeats--) {
        OK(cairn_map(self->on, function, &out, inputs, choices[choice].inputs));
        if (repeats > 0)
            out = fresh_like(self, &out, out.dtype);
    }
}

static void add_copy(program *self) {
    cairn_tensor view = any_view(self);
    cairn_tensor other = partner_of(self, view);
    if (roll(self, 4) == 0) {
        OK(cairn_fill(self->on, &view, cairn_integer_value(roll(self, 3))));
    } else if (roll(self, 3) == 0) {
        OK(cairn_copy(self->on, &view, &other));
    } else {
        cairn_tensor out = fresh_like(self, &view, any_dtype(self));
        OK(cairn_copy(self->on, &out, roll(self, 4) ? &view : &other));
    }
}

static void add_draw(program *self) {
    cairn_tensor view = any_floats(self);
    cairn_tensor out = roll(self, 4) ? fresh_like(self, &view, view.dtype) : view;
    int kind = roll(self, 5);
    if (kind == 0) {
        OK(cairn_normal(self->on, self->generator, &out, 0, 1));
    } else if (kind == 1) {
        OK(cairn_uniform(self->on, self->generator, &out, -1, 2));
    } else if (kind == 2) {
        OK(cairn_arange(self->on, &out, cairn_real_value(-1), cairn_real_value(0.25)));
    } else {
        cairn_tensor mask = fresh_like(self, &view, CAIRN_BOOL);
        OK(cairn_dropout(self->on, self->generator, &out, &mask, &view, 0.3));
    }
}

static void add_reduction(program *self) {
    cairn_reduction how = (cairn_reduction)roll(self, CAIRN_NORM_INF + 1);
    bool real = how == CAIRN_MEAN || how >= CAIRN_NORM_1;
    cairn_tensor view = real ? any_floats(self) : any_view(self);
    cairn_tensor shape = view;
    for (int axis = 0; axis < view.rank; axis++)
        shape.shape[axis] = roll(self, 2) ? view.shape[axis] : 1;
    bool finds = how == CAIRN_ARGMAX || how == CAIRN_ARGMIN;
    cairn_tensor out = fresh_like(self, &shape, finds ? CAIRN_INT64 : view.dtype);
    OK(cairn_reduce(self->on, how, &out, &view));
    if (roll(self, 2) && cairn_dtype_is_float(view.dtype)) {
        cairn_value inputs[] = {cairn_tensor_value(&view), cairn_tensor_value(&out)};
        cairn_tensor centred = fresh_like(self, &view, view.dtype);
        OK(cairn_map(self->on, CAIRN_SUB, &centred, inputs, 2));
    }
}

static void add_normalisation(program *self) {
    cairn_tensor view = any_floats(self);
    if (view.rank == 0)
        return;
    if (roll(self, 2)) {
        cairn_tensor out = fresh_like(self, &view, view.dtype);
        OK(cairn_softmax(self->on, (cairn_softmax_kind)roll(self, 3), &out, &view,
                         roll(self, view.rank)));
        return;
    }
    cairn_tensor rows = view;
    rows.shape[rows.rank - 1] = 1;
    cairn_tensor mean = fresh_like(self, &rows, CAIRN_FLOAT32);
    cairn_tensor rstd = fresh_like(self, &rows, CAIRN_FLOAT32);
    cairn_tensor out = fresh_like(self, &view, view.dtype);
    cairn_norm norm = {.input = &view, .axes = 1, .epsilon = 1e-5, .mean = &mean, .rstd = &rstd};
    OK(cairn_norm_forward(self->on, &out, &norm));
}

static cairn_tensor fresh_normal(program *self, cairn_dtype dtype, int rank, const int64_t *shape) {
    cairn_tensor made = fresh(self, dtype, rank, shape);
    OK(cairn_normal(self->on, self->generator, &made, 0, 0.2));
    return made;
}

/* Adds leading axes of size 1, or takes the first slice along those that are too many. */
static cairn_tensor with_rank(cairn_tensor view, int rank) {
    while (view.rank < rank)
        view = cairn_view_unsqueezed(&view, 0);
    size_t bytes = (size_t)rank * sizeof(int64_t);
    memmove(view.shape, view.shape + view.rank - rank, bytes);
    memmove(view.strides, view.strides + view.rank - rank, bytes);
    view.rank = rank;
    return view;
}

/* The bias is none, a row, a whole tensor, or the output itself. */
static void add_matmul(program *self) {
    cairn_tensor a = any_floats(self);
    if (a.rank < 2 || a.dtype == CAIRN_FLOAT64)
        return;
    a = with_rank(a, 2 + (roll(self, 3) == 0));
    int64_t depth = a.shape[a.rank - 1];
    int64_t columns = ONE_OF(self, int64_t, 5, 32, 48, 100) * (self->is_large ? 7 : 1);
    while (columns > 1 &&
           cairn_max(cairn_view_count(&a) / depth, depth) * columns > max_points(self))
        columns /= 2;
    cairn_tensor b = fresh_normal(self, a.dtype, SHAPE(depth, columns));
    cairn_tensor out = a;
    out.shape[out.rank - 1] = columns;
    cairn_dtype dtype = roll(self, 4) ? a.dtype : CAIRN_FLOAT32;
    int kind = roll(self, 4);
    cairn_tensor bias = out;
    if (kind > 0)
        bias = kind == 1 ? fresh_normal(self, dtype, SHAPE(columns))
                         : fresh_normal(self, dtype, out.rank, out.shape);
    out = kind == 3 ? bias : fresh_like(self, &out, dtype);
    double alpha = ONE_OF(self, double, 1, 1, 0.7);
    double beta = kind > 0 ? ONE_OF(self, double, 1, 1, -1.3) : 0;
    OK(cairn_matmul(self->on, &out, &a, &b, kind > 0 ? &bias : NULL, alpha, beta));
}

static cairn_tensor fresh_indices(program *self, int64_t limit, int rank, const int64_t *shape) {
    cairn_tensor made = fresh(self, roll(self, 3) ? CAIRN_INT64 : CAIRN_INT32, rank, shape);
    OK(cairn_integers(self->on, self->generator, &made, -limit, limit - 1));
    return made;
}

/* Indices pick either whole slices along an axis, or single elements. */
static void add_gather(program *self) {
    cairn_tensor table = any_view(self);
    if (table.rank == 0)
        return;
    int axis = roll(self, table.rank);
    cairn_tensor list = table;
    list.shape[axis] = roll(self, 2) ? table.shape[axis] : 1 + roll(self, (int)table.shape[axis]);
    bool picks_slices = roll(self, 2);
    cairn_tensor index = picks_slices
                             ? fresh_indices(self, table.shape[axis], SHAPE(list.shape[axis]))
                             : fresh_indices(self, table.shape[axis], list.rank, list.shape);
    list = fresh_like(self, &list, table.dtype);
    OK(picks_slices ? cairn_take(self->on, &list, &table, axis, &index, 1, CAIRN_INDEX_WRAP)
                    : cairn_gather(self->on, &list, &table, axis, &index, CAIRN_INDEX_WRAP));
}

/* Indices repeat, so the order of the writes shows in the bits. */
static void add_scatter(program *self) {
    cairn_tensor table = any_view(self);
    if (table.rank == 0)
        return;
    int axis = roll(self, table.rank);
    cairn_tensor values = partner_of(self, table);
    if (values.dtype != table.dtype) {
        cairn_tensor converted = fresh_like(self, &values, table.dtype);
        OK(cairn_copy(self->on, &converted, &values));
        values = converted;
    }
    unsigned flags = CAIRN_INDEX_WRAP | (roll(self, 2) ? CAIRN_INDEX_ACCUMULATE : 0);
    if (roll(self, 2)) {
        cairn_tensor index = fresh_indices(self, table.shape[axis], SHAPE(table.shape[axis]));
        OK(cairn_put(self->on, &table, &values, axis, &index, 1, flags));
    } else {
        cairn_tensor index = fresh_indices(self, table.shape[axis], table.rank, table.shape);
        OK(cairn_scatter(self->on, &table, &values, axis, &index, flags));
    }
}

static void add_scan(program *self) {
    cairn_tensor view = any_floats(self);
    if (view.rank == 0)
        return;
    cairn_tensor out = roll(self, 3) ? fresh_like(self, &view, view.dtype) : view;
    cairn_reduction how = roll(self, 4) ? CAIRN_SUM : CAIRN_PRODUCT;
    OK(cairn_scan(self->on, how, &out, &view, roll(self, view.rank)));
}

/* One for each query and key, or one for each head and key. */
static cairn_tensor fresh_mask(program *self, const cairn_tensor *query, int64_t keys) {
    if (roll(self, 2))
        return fresh_normal(self, query->dtype, SHAPE(query->shape[1], 1, keys));
    cairn_tensor mask = fresh(self, CAIRN_BOOL, SHAPE(query->shape[2], keys));
    OK(cairn_bernoulli(self->on, self->generator, &mask, cairn_real_value(0.7)));
    return mask;
}

static void add_attention_backward(program *self, const cairn_attention *forward) {
    cairn_dtype dtype = forward->query->dtype;
    cairn_tensor grad_out = fresh_normal(self, dtype, 4, forward->out->shape);
    cairn_tensor grad_key = fresh_like(self, forward->key, dtype);
    cairn_tensor grad_value = fresh_like(self, forward->value, dtype);
    cairn_tensor grad_query = fresh_like(self, forward->query, dtype);
    OK(cairn_attention_backward(self->on, &grad_query, &grad_key, &grad_value, &grad_out, forward));
}

/* A large program has no dropout, which cannot be tiled, and no backward op, whose many operands
 * need a larger budget than the others are run in. */
static void add_attention(program *self) {
    cairn_tensor query = any_floats(self);
    if (query.rank < 2 || query.dtype == CAIRN_FLOAT64)
        return;
    query = with_rank(query, 4);
    query.shape[2] = cairn_min(query.shape[2], 300);
    query.shape[3] = cairn_min(query.shape[3], 128);
    int64_t heads = query.shape[1];
    int64_t groups = heads % 2 == 0 && roll(self, 2) ? heads / 2 : heads;
    int64_t keys = ONE_OF(self, int64_t, 1, 7, 40, 530);
    while (keys > 1 && query.shape[0] * heads * keys * cairn_max(query.shape[2], query.shape[3]) >
                           max_points(self))
        keys /= 2;
    cairn_tensor key =
        fresh_normal(self, query.dtype, SHAPE(query.shape[0], groups, keys, query.shape[3]));
    cairn_tensor value = roll(self, 2) ? fresh_normal(self, key.dtype, 4, key.shape) : key;
    bool is_masked = roll(self, 2);
    cairn_tensor mask = is_masked ? fresh_mask(self, &query, keys) : key;
    cairn_tensor logsumexp = fresh(self, CAIRN_FLOAT32, 3, query.shape);
    cairn_tensor random_key = fresh(self, CAIRN_INT64, SHAPE(2));
    cairn_tensor out = fresh_like(self, &query, query.dtype);
    cairn_attention attention = {.query = &query,
                                 .key = &key,
                                 .value = &value,
                                 .mask = is_masked ? &mask : NULL,
                                 .scale = 0.25,
                                 .out = &out,
                                 .logsumexp = &logsumexp,
                                 .random_key = &random_key};
    attention.causal = roll(self, 2);
    attention.dropout = !self->is_large && roll(self, 3) == 0 ? 0.25 : 0;
    OK(cairn_attention_forward(self->on, self->generator, &attention));
    if (!self->is_large && roll(self, 2))
        add_attention_backward(self, &attention);
}

static void add_convolution_backward(program *self, const cairn_tensor *grad_out,
                                     const cairn_tensor *input, const cairn_tensor *weight,
                                     const cairn_convolution *how) {
    cairn_tensor grad_weight = fresh_like(self, weight, input->dtype);
    cairn_tensor grad_bias = fresh(self, input->dtype, SHAPE(grad_out->shape[1]));
    cairn_tensor grad_input = fresh_like(self, input, input->dtype);
    OK(cairn_convolution_backward(self->on, &grad_input, &grad_weight, &grad_bias, grad_out, input,
                                  weight, how));
}

/* Of one to three dimensions; dense or depthwise; strided, transposed or neither. */
static void add_convolution(program *self) {
    cairn_tensor input = any_floats(self);
    if (input.rank < 3 || input.rank > 5 || input.dtype == CAIRN_FLOAT64)
        return;
    int64_t channels = input.shape[1];
    cairn_convolution how = {.groups = roll(self, 3) ? 1 : channels, .transposed = !roll(self, 5)};
    cairn_tensor out = input;
    cairn_tensor weight = input;
    out.shape[1] = how.groups > 1 || roll(self, 2) ? channels : ONE_OF(self, int64_t, 8, 24, 72);
    weight.shape[how.transposed] = out.shape[1];
    weight.shape[!how.transposed] = channels;
    weight.shape[1] /= how.groups;
    for (int i = 0; i < input.rank - 2; i++) {
        how.stride[i] = ONE_OF(self, int64_t, 1, 1, 1, 2);
        how.dilation[i] = 1;
        how.padding[i] = roll(self, 2);
        weight.shape[2 + i] = 1 + 2 * how.padding[i];
        int64_t steps = input.shape[2 + i] - 1;
        out.shape[2 + i] = 1 + (how.transposed ? steps * how.stride[i] : steps / how.stride[i]);
    }
    if (cairn_max(cairn_view_count(&out), cairn_view_count(&weight)) > max_points(self))
        return;
    weight = fresh_normal(self, input.dtype, weight.rank, weight.shape);
    cairn_tensor bias = fresh_normal(self, input.dtype, SHAPE(out.shape[1]));
    out = fresh_like(self, &out, input.dtype);
    OK(cairn_convolution_forward(self->on, &out, &input, &weight, roll(self, 2) ? &bias : NULL,
                                 &how));
    if (roll(self, 4) == 0)
        add_convolution_backward(self, &out, &input, &weight, &how);
}

/* Joins two tensors along their channels. */
static void add_concat(program *self) {
    cairn_tensor parts[2] = {any_tensor(self)};
    parts[1] = partner_of(self, parts[0]);
    if (parts[0].rank < 2 || !cairn_same_shape(&parts[0], &parts[1]) ||
        2 * cairn_view_count(parts) > max_points(self))
        return;
    cairn_tensor out = parts[0];
    out.shape[1] *= 2;
    out = fresh_like(self, &out, out.dtype);
    OK(cairn_concat(self->on, &out, parts, 2, 1));
}

/* A mean over each channel's pixels, which then shifts them. */
static void add_pooled(program *self) {
    cairn_tensor image = any_floats(self);
    cairn_tensor means = image;
    for (int axis = 0; axis < image.rank; axis++)
        means.shape[axis] = axis == 1 || (axis == 0 && roll(self, 2)) ? image.shape[axis] : 1;
    means = fresh_like(self, &means, roll(self, 2) ? CAIRN_FLOAT64 : image.dtype);
    OK(cairn_reduce(self->on, CAIRN_MEAN, &means, &image));
    cairn_value inputs[] = {cairn_tensor_value(&image), cairn_tensor_value(&means)};
    cairn_tensor out = fresh_like(self, &image, image.dtype);
    OK(cairn_map(self->on, CAIRN_ADD, &out, inputs, 2));
}

static void add_channel_norm(program *self, const cairn_tensor *input) {
    int64_t channels = input->shape[1];
    const int64_t shape[] = {input->shape[0], channels % 2 ? 1 : 2};
    bool has_groups = roll(self, 2);
    cairn_tensor mean = fresh(self, CAIRN_FLOAT32, 1 + has_groups, has_groups ? shape : &channels);
    cairn_tensor rstd = fresh_like(self, &mean, CAIRN_FLOAT32);
    cairn_tensor grad_weight = fresh(self, CAIRN_FLOAT32, 1, &channels);
    cairn_tensor out = fresh_like(self, input, input->dtype);
    const cairn_channel_norm norm = {.input = input,
                                     .groups = has_groups ? shape[1] : 0,
                                     .epsilon = 0.25,
                                     .mean = &mean,
                                     .rstd = &rstd};
    OK(cairn_channel_norm_forward(self->on, &out, &norm));
    OK(cairn_channel_norm_backward(self->on, &out, &grad_weight, NULL, &out, &norm));
}

static void add_image_layer(program *self) {
    cairn_tensor input = any_floats(self);
    if (input.rank >= 2 && roll(self, 2)) {
        add_channel_norm(self, &input);
        return;
    }
    if (input.rank < 3 || input.rank > 5 || input.dtype == CAIRN_FLOAT64)
        return;
    cairn_tensor out = input;
    out.shape[2] = (input.shape[2] + 1) / 2;
    cairn_tensor indices = fresh_like(self, &out, CAIRN_INT64);
    cairn_tensor grad = fresh_like(self, &input, input.dtype);
    out = fresh_like(self, &out, input.dtype);
    const cairn_pooling pooling = {.is_adaptive = true, .indices = &indices};
    const cairn_interpolation resizing = {.mode = (cairn_interpolation_mode)roll(self, 4)};
    OK(cairn_pooling_forward(self->on, &out, &input, &pooling));
    OK(roll(self, 2) ? cairn_pooling_backward(self->on, &grad, &out, &pooling)
                     : cairn_interpolate(self->on, &grad, &out, &resizing));
}

static void free_tensor(program *self, int which) {
    cairn_buffer_free(self->live[which].buffer);
    memmove(&self->live[which], &self->live[which + 1],
            (size_t)(--self->count - which) * sizeof(cairn_tensor));
}

void launch_program(program *self) {
    static void (*const kinds[])(program *) = {
        add_map,    add_map,    add_map,        add_map,           add_map,       add_map,
        add_map,    add_map,    add_copy,       add_copy,          add_draw,      add_reduction,
        add_matmul, add_gather, add_scatter,    add_normalisation, add_attention, add_reduction,
        add_matmul, add_scan,   add_image_layer};
    static void (*const layers[])(program *) = {
        add_convolution, add_convolution,   add_convolution, add_convolution, add_map,
        add_map,         add_map,           add_copy,        add_concat,      add_pooled,
        add_reduction,   add_normalisation, add_matmul,      add_draw};
    while (self->count > INPUTS)
        free_tensor(self, INPUTS);
    self->dice = self->seed;
    int most_kept = self->is_large ? INPUTS + 5 : MAX_LIVE - MOST_MADE_BY_A_STEP;
    for (int i = 0; i < (self->is_large ? LARGE_STEPS : SMALL_STEPS); i++) {
        if (is_network(self))
            layers[roll(self, CAIRN_LENGTH(layers))](self);
        else
            kinds[roll(self, CAIRN_LENGTH(kinds))](self);
        while (self->count > most_kept || (self->count > INPUTS + 2 && roll(self, 2)))
            free_tensor(self,
                        self->count - 2 - roll(self, roll(self, 3) ? 1 : self->count - INPUTS - 1));
    }
}

static void choose_shape(program *self, int64_t shape[3]) {
    static const int64_t large[][3] = {{1, 1100, 1090}, {6, 300, 600},  {2, 33, 17000},
                                       {1, 2, 599999},  {32, 290, 128}, {2, 16000, 37}};
    if (self->is_large) {
        memcpy(shape, large[self->seed % CAIRN_LENGTH(large)], sizeof large[0]);
        return;
    }
    shape[0] = ONE_OF(self, int64_t, 1, 2, 6);
    shape[1] = ONE_OF(self, int64_t, 1, 4, 24, 33, 300);
    shape[2] = ONE_OF(self, int64_t, 1, 8, 16, 37, 128, 600, 17000, 34000);
    for (int axis = 0; shape[0] * shape[1] * shape[2] > SMALL_POINTS; axis = 1)
        shape[axis] = cairn_max(shape[axis] / 6, 1);
}

static void add_image(program *self) {
    int64_t shape[] = {ONE_OF(self, int64_t, 1, 2, 3), ONE_OF(self, int64_t, 8, 16, 24, 72),
                       ONE_OF(self, int64_t, 4, 7, 12), ONE_OF(self, int64_t, 1, 6, 9, 16)};
    if (self->is_large)
        shape[2] = LARGE_POINTS / (shape[0] * shape[1] * shape[3]);
    fresh_normal(self, ONE_OF(self, cairn_dtype, CAIRN_FLOAT32, CAIRN_FLOAT32, CAIRN_BFLOAT16), 4,
                 shape);
}

void begin_program(program *self, cairn_stream *on, uint64_t seed, bool is_large) {
    *self = (program){.seed = seed, .dice = ~seed, .is_large = is_large, .on = on};
    OK(cairn_generator_create(seed, &self->generator));
    int64_t shape[3];
    choose_shape(self, shape);
    for (int i = 0; i < INPUTS; i++) {
        if (is_network(self) && i >= 3) {
            add_image(self);
            continue;
        }
        int rank = i < 3 ? i : 3 - (i > 3 && roll(self, 2));
        cairn_tensor input =
            fresh(self, i % 2 ? any_float(self) : any_dtype(self), rank, shape + 3 - rank);
        OK(cairn_dtype_is_float(input.dtype)
               ? cairn_normal(on, self->generator, &input, 0, 2)
               : cairn_integers(on, self->generator, &input, 0, input.dtype == CAIRN_BOOL ? 1 : 9));
    }
}

void end_program(program *self) {
    while (self->count > 0)
        free_tensor(self, self->count - 1);
    cairn_generator_destroy(self->generator);
}
