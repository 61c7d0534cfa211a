/* Layer norm, and RMS norm, which is the same without the centring. */
#include "cairn/nn.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"

/* All three programs start with the same arguments. */
enum { OUT, INPUT, WEIGHT, MEAN, RSTD, LENGTH, OWN };

static void write_norm(cairn_writer *w) {
    enum { BIAS = OWN, EPSILON, RESIDUAL, SUM };
    work_like(w, INPUT);
    cairn_ssa x = get(w, INPUT);
    if (has(w, RESIDUAL)) {
        x = working(w, as_dtype(w, plus(w, x, get(w, RESIDUAL)), dtype_of(w, SUM)));
        put(w, SUM, x);
    }
    if (has(w, MEAN)) {
        cairn_ssa mean = row_mean(w, x, LENGTH);
        put(w, MEAN, mean);
        x = minus(w, x, mean);
    }
    cairn_ssa variance = row_mean(w, times(w, x, x), LENGTH);
    cairn_ssa rstd = reciprocal(w, unary(w, CAIRN_P_SQRT, plus(w, variance, get(w, EPSILON))));
    put(w, RSTD, rstd);
    cairn_ssa y = times(w, x, rstd);
    if (has(w, WEIGHT) && has(w, BIAS))
        y = times_plus(w, y, get(w, WEIGHT), get(w, BIAS));
    else if (has(w, WEIGHT))
        y = times(w, y, get(w, WEIGHT));
    else if (has(w, BIAS))
        y = plus(w, y, get(w, BIAS));
    put(w, OUT, y);
}

static cairn_ssa normalised(cairn_writer *w) {
    work_like(w, INPUT);
    cairn_ssa x = get(w, INPUT);
    return times(w, has(w, MEAN) ? minus(w, x, get(w, MEAN)) : x, get(w, RSTD));
}

static void write_input_gradient(cairn_writer *w) {
    cairn_ssa y = normalised(w);
    cairn_ssa grad = has(w, WEIGHT) ? times(w, get(w, OWN), get(w, WEIGHT)) : get(w, OWN);
    cairn_ssa along = row_mean(w, times(w, grad, y), LENGTH);
    cairn_ssa centred = has(w, MEAN) ? minus(w, grad, row_mean(w, grad, LENGTH)) : grad;
    put(w, OUT, times(w, times_plus(w, y, unary(w, CAIRN_P_NEG, along), centred), get(w, RSTD)));
}

static void write_parameter_gradients(cairn_writer *w) {
    enum { GRAD_BIAS = OWN + 1 };
    cairn_ssa y = normalised(w);
    cairn_ssa grad = get(w, OWN);
    put(w, OUT, row_sum(w, times(w, grad, y)));
    put(w, GRAD_BIAS, row_sum(w, grad));
}

typedef struct layout {
    uint32_t normalised; /* a bit for each normalised axis */
    int first;           /* the first normalised axis */
    int64_t length;
} layout;

static cairn_status check_parameter(const char *name, const cairn_norm *norm,
                                    const cairn_tensor *parameter) {
    CAIRN_CHECK_OPTIONAL(name, parameter);
    CAIRN_TRY(cairn_check_float(name, parameter));
    return cairn_check_shaped(name, parameter, norm->axes,
                              norm->input->shape + norm->input->rank - norm->axes);
}

static cairn_status check_norm(const char *name, const cairn_norm *norm, layout *out) {
    CAIRN_REQUIRE(norm, "%s: the description is NULL", name);
    CAIRN_CHECK_TENSORS(name, norm->input, norm->rstd);
    CAIRN_CHECK_OPTIONAL(name, norm->mean);
    const cairn_tensor *input = norm->input;
    CAIRN_REQUIRE(norm->axes >= 1 && norm->axes <= input->rank,
                  "%s: cannot normalise %d axes of shape %s", name, norm->axes,
                  CAIRN_SHAPE_OF(input));
    int first = input->rank - norm->axes;
    *out = (layout){((1U << norm->axes) - 1) << first, first,
                    cairn_shape_count(norm->axes, input->shape + first)};
    cairn_tensor rows = *input;
    for (int axis = first; axis < input->rank; axis++)
        rows.shape[axis] = 1;
    CAIRN_TRY(cairn_check_float(name, input));
    CAIRN_TRY(cairn_check_shaped(name, norm->mean, rows.rank, rows.shape));
    CAIRN_TRY(cairn_check_shaped(name, norm->rstd, rows.rank, rows.shape));
    CAIRN_TRY(check_parameter(name, norm, norm->weight));
    return check_parameter(name, norm, norm->bias);
}

static cairn_status normalise(cairn_stream *stream, const cairn_tensor *out,
                              const cairn_tensor *sum, const cairn_tensor *residual,
                              const cairn_norm *norm) {
    layout axes;
    CAIRN_TRY(check_norm("norm", norm, &axes));
    CAIRN_CHECK_TENSORS("norm", out);
    CAIRN_TRY(cairn_check_shaped("norm", residual, norm->input->rank, norm->input->shape));
    CAIRN_TRY(cairn_check_float("norm", sum));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "norm", write_norm, 0, norm->input, axes.normalised);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, norm->input);
    cairn_kernel_input(&kernel, norm->weight);
    cairn_kernel_output(&kernel, norm->mean, CAIRN_PER_ROW);
    cairn_kernel_output(&kernel, norm->rstd, CAIRN_PER_ROW);
    cairn_kernel_real(&kernel, (double)axes.length);
    cairn_kernel_input(&kernel, norm->bias);
    cairn_kernel_real(&kernel, norm->epsilon);
    cairn_kernel_input(&kernel, residual);
    cairn_kernel_output(&kernel, sum, CAIRN_PER_POINT);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_norm_forward(cairn_stream *stream, const cairn_tensor *out,
                                const cairn_norm *norm) {
    return normalise(stream, out, NULL, NULL, norm);
}

cairn_status cairn_add_norm_forward(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *sum, const cairn_tensor *residual,
                                    const cairn_norm *norm) {
    CAIRN_CHECK_TENSORS("norm", sum, residual);
    return normalise(stream, out, sum, residual, norm);
}

static void add_backward_inputs(cairn_kernel *kernel, const cairn_norm *norm, const layout *axes,
                                const cairn_tensor *grad_out) {
    cairn_kernel_input(kernel, norm->input);
    cairn_kernel_input(kernel, norm->weight);
    cairn_kernel_input(kernel, norm->mean);
    cairn_kernel_input(kernel, norm->rstd);
    cairn_kernel_real(kernel, (double)axes->length);
    cairn_kernel_input(kernel, grad_out);
}

static bool overlap(const cairn_tensor *a, const cairn_tensor *b) {
    return a && b && cairn_views_may_overlap(a, b);
}

cairn_status cairn_norm_backward(cairn_stream *stream, const cairn_tensor *grad_input,
                                 const cairn_tensor *grad_weight, const cairn_tensor *grad_bias,
                                 const cairn_tensor *grad_out, const cairn_norm *norm) {
    const char *name = "norm_backward";
    layout axes;
    CAIRN_TRY(check_norm(name, norm, &axes));
    CAIRN_CHECK_TENSORS(name, grad_out);
    CAIRN_CHECK_OPTIONAL(name, grad_input);
    CAIRN_TRY(cairn_check_shaped(name, grad_out, norm->input->rank, norm->input->shape));
    CAIRN_TRY(cairn_check_shaped(name, grad_input, norm->input->rank, norm->input->shape));
    CAIRN_TRY(check_parameter(name, norm, grad_weight));
    CAIRN_TRY(check_parameter(name, norm, grad_bias));
    CAIRN_TRY(cairn_check_writable(name, grad_input));
    const cairn_tensor *inputs[] = {norm->input, norm->weight, norm->mean, norm->rstd, grad_out};
    for (int i = 0; grad_input && i < CAIRN_LENGTH(inputs); i++)
        CAIRN_REQUIRE(!overlap(grad_weight, inputs[i]) && !overlap(grad_bias, inputs[i]),
                      "%s: of the gradients, only the input's may overlap an input", name);
    cairn_kernel kernel;
    /* The parameters' gradients are computed first, so that grad_input may overwrite
     * grad_out. */
    if (grad_weight || grad_bias) {
        cairn_kernel_begin(&kernel, name, write_parameter_gradients, 0, norm->input,
                           (1U << axes.first) - 1);
        cairn_kernel_output(&kernel, grad_weight, CAIRN_PER_ROW);
        add_backward_inputs(&kernel, norm, &axes, grad_out);
        cairn_kernel_output(&kernel, grad_bias, CAIRN_PER_ROW);
        CAIRN_TRY(cairn_kernel_launch(&kernel, stream, NULL));
    }
    if (!grad_input)
        return CAIRN_OK;
    cairn_kernel_begin(&kernel, name, write_input_gradient, 0, norm->input, axes.normalised);
    cairn_kernel_output(&kernel, grad_input, CAIRN_PER_POINT);
    add_backward_inputs(&kernel, norm, &axes, grad_out);
    return cairn_kernel_launch(&kernel, stream, NULL);
}
