/* Batch norm and group norm. Each pass has three steps: sums over each channel's pixels, a small
 * kernel that turns those into a few factors for each channel, and a pointwise kernel. So the two
 * large kernels vectorise in any memory format, and the last fuses with what follows it. */
#include <inttypes.h>

#include "cairn/nn.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

/* Where a small kernel's statistics come from. */
typedef enum statistics { OF_BATCH, OF_GROUPS, RUNNING } statistics;

/* One pass. What each channel has of its own is in three views of the same elements: `beside` the
 * input, to which it broadcasts; `grouped`, as [samples, groups, a group's channels]; and flat. For
 * batch norm there is one sample, and each channel is a group. */
typedef struct pass {
    const char *name;
    cairn_stream *stream;
    const cairn_channel_norm *norm;
    statistics kind;
    cairn_tensor beside, grouped;
    uint32_t summed; /* the input's axes that a channel's sums run over */
    int64_t count;   /* the elements of such a sum */
    cairn_scratch scratch;
} pass;

/* In float64, the squares of narrower floats are exact, and their sum loses less to a large mean
 * than the mean itself does when it is rounded. So only float64 needs a second sweep. */
static void write_moments(cairn_writer *w) {
    enum { MEAN, VARIANCE, INPUT, COUNT };
    w->type = CAIRN_F64;
    cairn_ssa x = get(w, INPUT);
    cairn_ssa mean = row_mean(w, x, COUNT);
    put(w, MEAN, mean);
    if (dtype_of(w, INPUT) == CAIRN_FLOAT64) {
        cairn_ssa deviation = minus(w, x, mean);
        put(w, VARIANCE, row_mean(w, times(w, deviation, deviation), COUNT));
        return;
    }
    cairn_ssa variance = minus(w, row_mean(w, times(w, x, x), COUNT), times(w, mean, mean));
    put(w, VARIANCE, binary(w, CAIRN_P_MAX, variance, number(w, 0)));
}

static cairn_ssa group_mean(cairn_writer *w, cairn_ssa of_channel, int group_size) {
    return variant(w) == OF_GROUPS ? row_mean(w, of_channel, group_size) : of_channel;
}

static cairn_ssa rstd_of(cairn_writer *w, cairn_ssa variance, int epsilon) {
    cairn_ssa spread = plus(w, variance, get(w, epsilon));
    cairn_ssa rstd = reciprocal(w, unary(w, CAIRN_P_SQRT, spread));
    /* As in PyTorch, a constant channel with no epsilon gives its bias. */
    return variant(w) == OF_BATCH ? choose(w, equal(w, spread, number(w, 0)), spread, rstd) : rstd;
}

static cairn_ssa weighted(cairn_writer *w, cairn_ssa value, int weight) {
    return has(w, weight) ? times(w, value, get(w, weight)) : value;
}

static void update_running(cairn_writer *w, int out, int old, cairn_ssa now, int momentum) {
    if (has(w, out))
        put(w, out,
            plus(w, times(w, get(w, momentum), now),
                 times(w, minus(w, number(w, 1), get(w, momentum)), get(w, old))));
}

static void write_factors(cairn_writer *w) {
    enum { SCALE, SHIFT, MEAN, RSTD, NEW_MEAN, NEW_VARIANCE, OLD_MEAN, OLD_VARIANCE, WEIGHT, BIAS };
    enum { OWN_MEAN = BIAS + 1, OWN_VARIANCE, GROUP_SIZE, EPSILON, MOMENTUM, UNBIASING };
    w->type = CAIRN_F64;
    cairn_ssa mean = group_mean(w, get(w, OWN_MEAN), GROUP_SIZE);
    cairn_ssa variance = get(w, OWN_VARIANCE);
    if (variant(w) == OF_GROUPS) {
        cairn_ssa apart = minus(w, get(w, OWN_MEAN), mean);
        variance = group_mean(w, plus(w, variance, times(w, apart, apart)), GROUP_SIZE);
    }
    cairn_ssa rstd = rstd_of(w, variance, EPSILON);
    cairn_ssa scale = working(w, as_dtype(w, weighted(w, rstd, WEIGHT), dtype_of(w, SCALE)));
    cairn_ssa bias = has(w, BIAS) ? get(w, BIAS) : number(w, 0);
    put(w, SCALE, scale);
    put(w, SHIFT, variant(w) == RUNNING ? bias : minus(w, bias, times(w, mean, scale)));
    put(w, MEAN, mean);
    put(w, RSTD, rstd);
    update_running(w, NEW_MEAN, OLD_MEAN, mean, MOMENTUM);
    update_running(w, NEW_VARIANCE, OLD_VARIANCE, times(w, variance, get(w, UNBIASING)), MOMENTUM);
}

/* A running mean is exact, so taking it off first loses nothing however large it is. */
static void write_normalising(cairn_writer *w) {
    enum { OUT, INPUT, SCALE, SHIFT, MEAN };
    work_like(w, SCALE);
    cairn_ssa x = has(w, MEAN) ? minus(w, get(w, INPUT), get(w, MEAN)) : get(w, INPUT);
    put(w, OUT, times_plus(w, x, get(w, SCALE), get(w, SHIFT)));
}

static void write_gradient_sums(cairn_writer *w) {
    enum { TOTAL, PRODUCTS, GRAD, INPUT };
    w->type = CAIRN_F64;
    cairn_ssa grad = get(w, GRAD);
    put(w, TOTAL, row_sum(w, grad));
    put(w, PRODUCTS, row_sum(w, times(w, grad, get(w, INPUT))));
}

/* The input's gradient is grad * scale + input * slope + shift. `along` is a channel's sum of the
 * gradient times the normalised input. */
static void write_gradient_factors(cairn_writer *w) {
    enum { SCALE, SLOPE, SHIFT, ALONG, TOTAL, PRODUCTS, MEAN, SPREAD, WEIGHT };
    enum { GROUP_SIZE = WEIGHT + 1, COUNT, EPSILON };
    w->type = CAIRN_F64;
    cairn_ssa rstd = variant(w) == RUNNING ? rstd_of(w, get(w, SPREAD), EPSILON) : get(w, SPREAD);
    put(w, SCALE, weighted(w, rstd, WEIGHT));
    if (!has(w, TOTAL))
        return;
    cairn_ssa mean = get(w, MEAN);
    cairn_ssa total = get(w, TOTAL);
    cairn_ssa along = times(w, minus(w, get(w, PRODUCTS), times(w, mean, total)), rstd);
    put(w, ALONG, along);
    if (!has(w, SLOPE))
        return;
    cairn_ssa share = unary(w, CAIRN_P_NEG, over(w, rstd, get(w, COUNT)));
    cairn_ssa slope =
        times(w, times(w, group_mean(w, weighted(w, along, WEIGHT), GROUP_SIZE), share), rstd);
    slope = working(w, as_dtype(w, slope, dtype_of(w, SLOPE)));
    cairn_ssa level = times(w, group_mean(w, weighted(w, total, WEIGHT), GROUP_SIZE), share);
    put(w, SLOPE, slope);
    put(w, SHIFT, minus(w, level, times(w, mean, slope)));
}

static void write_parameter_gradients(cairn_writer *w) {
    enum { GRAD_WEIGHT, GRAD_BIAS, ALONG, TOTAL };
    put(w, GRAD_WEIGHT, row_sum(w, raw(w, ALONG)));
    put(w, GRAD_BIAS, row_sum(w, raw(w, TOTAL)));
}

static void write_input_gradient(cairn_writer *w) {
    enum { OUT, GRAD, SCALE, INPUT, SLOPE, SHIFT };
    work_like(w, SCALE);
    if (!has(w, INPUT)) {
        put(w, OUT, times(w, get(w, GRAD), get(w, SCALE)));
        return;
    }
    cairn_ssa rest = times_plus(w, get(w, INPUT), get(w, SLOPE), get(w, SHIFT));
    put(w, OUT, times_plus(w, get(w, GRAD), get(w, SCALE), rest));
}

static cairn_status check_per_channel(const pass *self, const cairn_tensor *values) {
    CAIRN_CHECK_OPTIONAL(self->name, values);
    CAIRN_TRY(cairn_check_float(self->name, values));
    return cairn_check_shaped(self->name, values, 1, &self->norm->input->shape[1]);
}

static cairn_status check_statistics(const pass *self) {
    const cairn_channel_norm *norm = self->norm;
    CAIRN_TRY(check_per_channel(self, norm->running_mean));
    CAIRN_TRY(check_per_channel(self, norm->running_variance));
    if (self->kind == RUNNING) {
        CAIRN_REQUIRE(norm->running_mean && norm->running_variance,
                      "%s: needs a mean and an rstd, or both running statistics", self->name);
        return CAIRN_OK;
    }
    CAIRN_REQUIRE(self->count > 0, "%s: an input of shape %s has no elements to take statistics of",
                  self->name, CAIRN_SHAPE_OF(norm->input));
    CAIRN_TRY(cairn_check_alike(self->name, (const cairn_tensor *[]){norm->mean, norm->rstd}, 2));
    if (self->kind == OF_BATCH)
        return check_per_channel(self, norm->mean);
    CAIRN_REQUIRE(!norm->running_mean && !norm->running_variance,
                  "%s: only batch norm has running statistics", self->name);
    return cairn_check_shaped(self->name, norm->mean, 2, self->grouped.shape);
}

/* `like_input` is the result or gradient that the call cannot do without. */
static cairn_status begin_pass(pass *self, const cairn_tensor *like_input) {
    const cairn_channel_norm *norm = self->norm;
    CAIRN_REQUIRE(norm, "%s: the description is NULL", self->name);
    const cairn_tensor *input = norm->input;
    CAIRN_TRY(cairn_check_alike(self->name, (const cairn_tensor *[]){input, like_input}, 2));
    CAIRN_TRY(cairn_check_axis(self->name, input, 1));
    int64_t channels = input->shape[1];
    int64_t groups = norm->groups;
    CAIRN_REQUIRE(groups == 0 || (groups > 0 && channels > 0 && channels % groups == 0),
                  "%s: %" PRId64 " channels do not make %" PRId64 " equal groups", self->name,
                  channels, groups);
    self->kind = groups > 0 ? OF_GROUPS : norm->mean || norm->rstd ? OF_BATCH : RUNNING;
    cairn_tensor kept = *input;
    self->count = 1;
    for (int axis = 0; axis < input->rank; axis++) {
        if (axis == 1 || (axis == 0 && groups > 0))
            continue;
        self->summed |= 1U << axis;
        self->count *= input->shape[axis];
        kept.shape[axis] = 1;
    }
    self->beside = cairn_view_dense(CAIRN_FLOAT64, kept.rank, kept.shape);
    const int64_t grouped[] = {kept.shape[0], groups ? groups : channels,
                               groups ? channels / groups : 1};
    self->grouped = cairn_view_dense(CAIRN_FLOAT64, 3, grouped);
    CAIRN_TRY(check_per_channel(self, norm->weight));
    CAIRN_TRY(check_per_channel(self, norm->bias));
    return check_statistics(self);
}

static cairn_status check_apart(const pass *self, const cairn_tensor *result,
                                const cairn_tensor *other) {
    CAIRN_TRY(cairn_check_writable(self->name, result));
    CAIRN_REQUIRE(!result || !other || !cairn_views_may_overlap(result, other),
                  "%s: a result of shape %s may not overlap an input", self->name,
                  CAIRN_SHAPE_OF(result));
    return CAIRN_OK;
}

/* A temporary with an element for each channel of each sample. */
typedef struct channel_values {
    cairn_tensor beside, grouped;
} channel_values;

static cairn_status allocate(pass *self, cairn_dtype dtype, channel_values *out, int count) {
    for (int i = 0; i < count; i++) {
        CAIRN_TRY(cairn_scratch_tensor(&self->scratch, self->stream, dtype, self->beside.rank,
                                       self->beside.shape, &out[i].beside));
        out[i].grouped = self->grouped;
        out[i].grouped.buffer = out[i].beside.buffer;
        out[i].grouped.dtype = dtype;
    }
    return CAIRN_OK;
}

static cairn_dtype factor_dtype(const pass *self) {
    return cairn_type_dtype(cairn_dtype_type(self->norm->input->dtype));
}

/* Views a tensor of [channels] or [samples, groups] as grouped, in `view`. Lets NULL pass. */
static const cairn_tensor *as_grouped(const pass *self, const cairn_tensor *given,
                                      cairn_tensor *view) {
    if (!given)
        return NULL;
    *view = cairn_view_unsqueezed(given, given->rank);
    if (given->rank == 1 && given->shape[0] > 1) {
        view->shape[0] = self->grouped.shape[1];
        view->shape[1] = self->grouped.shape[2];
        view->strides[0] = view->shape[0] > 1 ? given->strides[0] * view->shape[1] : 0;
        view->strides[1] = given->strides[0];
    }
    return view;
}

static void add_grouped_input(const pass *self, cairn_kernel *kernel, const cairn_tensor *given) {
    cairn_tensor view;
    cairn_kernel_input(kernel, as_grouped(self, given, &view));
}

static void begin_small_kernel(const pass *self, cairn_kernel *kernel, cairn_recipe recipe) {
    cairn_kernel_begin(kernel, self->name, recipe, self->kind, &self->grouped,
                       self->kind == OF_GROUPS ? 1U << 2 : 0);
}

static cairn_status take_moments(pass *self, channel_values moments[2]) {
    CAIRN_TRY(allocate(self, CAIRN_FLOAT64, moments, 2));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, self->name, write_moments, 0, self->norm->input, self->summed);
    for (int i = 0; i < 2; i++)
        cairn_kernel_output(&kernel, &moments[i].beside, CAIRN_PER_ROW);
    cairn_kernel_input(&kernel, self->norm->input);
    cairn_kernel_real(&kernel, (double)self->count);
    return cairn_kernel_launch(&kernel, self->stream, NULL);
}

static cairn_status find_factors(pass *self, const channel_values factors[2]) {
    const cairn_channel_norm *norm = self->norm;
    bool is_constant = self->kind == RUNNING;
    const cairn_tensor *running[] = {norm->running_mean, norm->running_variance};
    const cairn_tensor *results[] = {norm->mean, norm->rstd, running[0], running[1]};
    channel_values moments[2];
    if (!is_constant)
        CAIRN_TRY(take_moments(self, moments));
    cairn_kernel kernel;
    cairn_tensor view;
    begin_small_kernel(self, &kernel, write_factors);
    for (int i = 0; i < 2; i++)
        cairn_kernel_output(&kernel, &factors[i].grouped, CAIRN_PER_POINT);
    for (int i = 0; i < CAIRN_LENGTH(results); i++)
        cairn_kernel_output(&kernel, is_constant ? NULL : as_grouped(self, results[i], &view),
                            self->kind == OF_GROUPS ? CAIRN_PER_ROW : CAIRN_PER_POINT);
    for (int i = 0; i < 2; i++)
        add_grouped_input(self, &kernel, is_constant ? NULL : running[i]);
    add_grouped_input(self, &kernel, norm->weight);
    add_grouped_input(self, &kernel, norm->bias);
    for (int i = 0; i < 2; i++)
        cairn_kernel_input(&kernel,
                           is_constant ? as_grouped(self, running[i], &view) : &moments[i].grouped);
    cairn_kernel_real(&kernel, (double)self->grouped.shape[2]);
    cairn_kernel_real(&kernel, norm->epsilon);
    cairn_kernel_real(&kernel, norm->momentum);
    cairn_kernel_real(&kernel, (double)self->count / (double)(self->count - 1));
    return cairn_kernel_launch(&kernel, self->stream, NULL);
}

static cairn_status normalise(pass *self, const cairn_tensor *out) {
    const cairn_channel_norm *norm = self->norm;
    channel_values factors[2];
    CAIRN_TRY(allocate(self, factor_dtype(self), factors, 2));
    CAIRN_TRY(find_factors(self, factors));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, self->name, write_normalising, 0, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, norm->input);
    for (int i = 0; i < 2; i++)
        cairn_kernel_input(&kernel, &factors[i].beside);
    if (self->kind == RUNNING) {
        cairn_tensor mean = *norm->running_mean;
        while (mean.rank < out->rank - 1)
            mean = cairn_view_unsqueezed(&mean, mean.rank);
        cairn_kernel_input(&kernel, &mean);
    }
    return cairn_kernel_launch(&kernel, self->stream, NULL);
}

cairn_status cairn_channel_norm_forward(cairn_stream *stream, const cairn_tensor *out,
                                        const cairn_channel_norm *norm) {
    pass self = {.name = "channel_norm", .stream = stream, .norm = norm};
    CAIRN_TRY(begin_pass(&self, out));
    CAIRN_TRY(cairn_check_writable(self.name, out));
    const cairn_tensor *results[] = {norm->mean, norm->rstd, norm->running_mean,
                                     norm->running_variance};
    for (int i = 0; self.kind != RUNNING && i < CAIRN_LENGTH(results); i++)
        CAIRN_TRY(check_apart(&self, results[i], norm->input));
    return cairn_scratch_end(&self.scratch, normalise(&self, out));
}

/* A backward pass's temporaries. The first two are its sums, and the last three its factors. */
enum { TOTAL, PRODUCTS, ALONG, SCALE, SLOPE, SHIFT, TEMPORARIES };

static cairn_status find_gradient_factors(const pass *self, const channel_values *values,
                                          const cairn_tensor *grad_out, bool has_sums) {
    const cairn_channel_norm *norm = self->norm;
    bool is_constant = self->kind == RUNNING;
    cairn_kernel kernel;
    if (has_sums) {
        cairn_kernel_begin(&kernel, self->name, write_gradient_sums, 0, norm->input, self->summed);
        for (int i = TOTAL; i <= PRODUCTS; i++)
            cairn_kernel_output(&kernel, &values[i].beside, CAIRN_PER_ROW);
        cairn_kernel_input(&kernel, grad_out);
        cairn_kernel_input(&kernel, norm->input);
        CAIRN_TRY(cairn_kernel_launch(&kernel, self->stream, NULL));
    }
    begin_small_kernel(self, &kernel, write_gradient_factors);
    for (int i = SCALE; i <= SHIFT; i++)
        cairn_kernel_output(&kernel, i == SCALE || !is_constant ? &values[i].grouped : NULL,
                            CAIRN_PER_POINT);
    cairn_kernel_output(&kernel, has_sums ? &values[ALONG].grouped : NULL, CAIRN_PER_POINT);
    for (int i = TOTAL; i <= PRODUCTS; i++)
        cairn_kernel_input(&kernel, has_sums ? &values[i].grouped : NULL);
    add_grouped_input(self, &kernel, is_constant ? norm->running_mean : norm->mean);
    add_grouped_input(self, &kernel, is_constant ? norm->running_variance : norm->rstd);
    add_grouped_input(self, &kernel, norm->weight);
    cairn_kernel_real(&kernel, (double)self->grouped.shape[2]);
    cairn_kernel_real(&kernel, (double)self->count);
    cairn_kernel_real(&kernel, norm->epsilon);
    return cairn_kernel_launch(&kernel, self->stream, NULL);
}

static cairn_status differentiate(pass *self, const cairn_tensor *grad_input,
                                  const cairn_tensor *const grad_parameters[2],
                                  const cairn_tensor *grad_out) {
    bool is_constant = self->kind == RUNNING;
    bool has_parameters = grad_parameters[0] || grad_parameters[1];
    channel_values values[TEMPORARIES];
    CAIRN_TRY(allocate(self, CAIRN_FLOAT64, values, SCALE));
    CAIRN_TRY(allocate(self, factor_dtype(self), values + SCALE, TEMPORARIES - SCALE));
    CAIRN_TRY(find_gradient_factors(self, values, grad_out, has_parameters || !is_constant));
    cairn_kernel kernel;
    if (has_parameters) {
        cairn_tensor view;
        cairn_kernel_begin(&kernel, self->name, write_parameter_gradients, 0, &self->grouped, 1);
        for (int i = 0; i < 2; i++)
            cairn_kernel_output(&kernel, as_grouped(self, grad_parameters[i], &view),
                                CAIRN_PER_ROW);
        cairn_kernel_input(&kernel, &values[ALONG].grouped);
        cairn_kernel_input(&kernel, &values[TOTAL].grouped);
        CAIRN_TRY(cairn_kernel_launch(&kernel, self->stream, NULL));
    }
    if (!grad_input)
        return CAIRN_OK;
    cairn_kernel_begin(&kernel, self->name, write_input_gradient, 0, grad_input, 0);
    cairn_kernel_output(&kernel, grad_input, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, grad_out);
    cairn_kernel_input(&kernel, &values[SCALE].beside);
    if (!is_constant) {
        cairn_kernel_input(&kernel, self->norm->input);
        for (int i = SLOPE; i <= SHIFT; i++)
            cairn_kernel_input(&kernel, &values[i].beside);
    }
    return cairn_kernel_launch(&kernel, self->stream, NULL);
}

cairn_status cairn_channel_norm_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                         const cairn_tensor *grad_weight,
                                         const cairn_tensor *grad_bias,
                                         const cairn_tensor *grad_out,
                                         const cairn_channel_norm *norm) {
    pass self = {.name = "channel_norm_backward", .stream = stream, .norm = norm};
    CAIRN_TRY(begin_pass(&self, grad_out));
    if (grad_input)
        CAIRN_TRY(cairn_check_alike(self.name, (const cairn_tensor *[]){grad_out, grad_input}, 2));
    CAIRN_TRY(cairn_check_writable(self.name, grad_input));
    const cairn_tensor *const grad_parameters[] = {grad_weight, grad_bias};
    for (int i = 0; i < CAIRN_LENGTH(grad_parameters); i++) {
        CAIRN_TRY(check_per_channel(&self, grad_parameters[i]));
        CAIRN_TRY(check_apart(&self, grad_parameters[i], norm->input));
        CAIRN_TRY(check_apart(&self, grad_parameters[i], grad_out));
    }
    return cairn_scratch_end(&self.scratch,
                             differentiate(&self, grad_input, grad_parameters, grad_out));
}
