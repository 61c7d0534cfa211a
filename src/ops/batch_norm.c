/* Batch norm with statistics that are given: a scale and a shift for each channel. */
#include "cairn/nn.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"
#include "ops/scratch.h"

static void write_factors(cairn_writer *w) {
    enum { SCALE, SHIFT, MEAN, VARIANCE, WEIGHT, BIAS, EPSILON };
    work_like(w, SCALE);
    cairn_ssa scale =
        reciprocal(w, unary(w, CAIRN_P_SQRT, plus(w, get(w, VARIANCE), get(w, EPSILON))));
    if (has(w, WEIGHT))
        scale = times(w, scale, get(w, WEIGHT));
    cairn_ssa shift =
        minus(w, has(w, BIAS) ? get(w, BIAS) : number(w, 0), times(w, get(w, MEAN), scale));
    put(w, SCALE, scale);
    put(w, SHIFT, shift);
}

static void write_scaling(cairn_writer *w) {
    enum { OUT, INPUT, SCALE, SHIFT };
    work_like(w, SCALE);
    put(w, OUT, times_plus(w, get(w, INPUT), get(w, SCALE), get(w, SHIFT)));
}

static cairn_status normalise(cairn_stream *stream, cairn_scratch *scratch, const cairn_tensor *out,
                              const cairn_tensor *input, const cairn_tensor *const parameters[4],
                              double epsilon) {
    cairn_dtype wide = cairn_type_dtype(cairn_dtype_type(input->dtype));
    cairn_tensor factors[2];
    for (int i = 0; i < 2; i++)
        CAIRN_TRY(cairn_scratch_tensor(scratch, stream, wide, 1, &input->shape[1], &factors[i]));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, "batch norm", write_factors, 0, &factors[0], 0);
    for (int i = 0; i < 2; i++)
        cairn_kernel_output(&kernel, &factors[i], CAIRN_PER_POINT);
    for (int i = 0; i < 4; i++)
        cairn_kernel_input(&kernel, parameters[i]);
    cairn_kernel_real(&kernel, epsilon);
    CAIRN_TRY(cairn_kernel_launch(&kernel, stream, NULL));

    cairn_kernel_begin(&kernel, "batch norm", write_scaling, 0, out, 0);
    cairn_kernel_output(&kernel, out, CAIRN_PER_POINT);
    cairn_kernel_input(&kernel, input);
    for (int i = 0; i < 2; i++) {
        while (factors[i].rank < input->rank - 1)
            factors[i] = cairn_view_unsqueezed(&factors[i], factors[i].rank);
        cairn_kernel_input(&kernel, &factors[i]);
    }
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_batch_norm_inference(cairn_stream *stream, const cairn_tensor *out,
                                        const cairn_tensor *input, const cairn_tensor *mean,
                                        const cairn_tensor *variance, const cairn_tensor *weight,
                                        const cairn_tensor *bias, double epsilon) {
    const char *name = "batch norm";
    const cairn_tensor *const parameters[] = {mean, variance, weight, bias};
    CAIRN_TRY(cairn_check_alike(name, (const cairn_tensor *[]){input, out}, 2));
    CAIRN_CHECK_TENSORS(name, mean, variance);
    CAIRN_CHECK_OPTIONAL(name, weight, bias);
    CAIRN_TRY(cairn_check_axis(name, input, 1));
    for (int i = 0; i < CAIRN_LENGTH(parameters); i++) {
        CAIRN_TRY(cairn_check_float(name, parameters[i]));
        CAIRN_TRY(cairn_check_shaped(name, parameters[i], 1, &input->shape[1]));
    }
    cairn_scratch scratch = {0};
    return cairn_scratch_end(&scratch,
                             normalise(stream, &scratch, out, input, parameters, epsilon));
}
