#include <math.h>

#include "cairn/nn.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"

enum { OUT, INPUT, FORWARD_OUT };

static void write_softmax(cairn_writer *w) {
    work_like(w, OUT);
    cairn_ssa x = get(w, INPUT);
    cairn_ssa peak = working(w, reduce_row(w, CAIRN_REDUCE_MAX, x));
    cairn_ssa shifted = minus(w, x, peak);
    cairn_ssa weight = unary(w, CAIRN_P_EXP, shifted);
    cairn_ssa total = working(w, row_sum(w, weight));
    cairn_ssa result = variant(w) == CAIRN_LOG_SOFTMAX
                           ? minus(w, shifted, unary(w, CAIRN_P_LOG, total))
                           : times(w, weight, reciprocal(w, total));
    if (variant(w) == CAIRN_SAFE_SOFTMAX)
        result = choose(w, equal(w, peak, number(w, -INFINITY)), number(w, 0), result);
    put(w, OUT, result);
}

static void write_softmax_backward(cairn_writer *w) {
    work_like(w, FORWARD_OUT);
    cairn_ssa grad = get(w, INPUT);
    cairn_ssa y = get(w, FORWARD_OUT);
    if (variant(w) == CAIRN_LOG_SOFTMAX)
        put(w, OUT,
            minus(w, grad, times(w, unary(w, CAIRN_P_EXP, y), working(w, row_sum(w, grad)))));
    else
        put(w, OUT, times(w, y, minus(w, grad, working(w, row_sum(w, times(w, grad, y))))));
}

/* tensors: OUT, INPUT and, for backward, FORWARD_OUT. */
static cairn_status launch(cairn_stream *stream, const char *name, cairn_recipe recipe,
                           cairn_softmax_kind kind, const cairn_tensor *const *tensors, int count,
                           int axis) {
    CAIRN_REQUIRE((unsigned)kind <= CAIRN_SAFE_SOFTMAX, "%s: %d is not a kind of softmax", name,
                  (int)kind);
    CAIRN_TRY(cairn_check_alike(name, tensors, count));
    CAIRN_TRY(cairn_check_axis(name, tensors[OUT], axis));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, recipe, kind, tensors[OUT], 1U << axis);
    cairn_kernel_output(&kernel, tensors[OUT], CAIRN_PER_POINT);
    for (int i = INPUT; i < count; i++)
        cairn_kernel_input(&kernel, tensors[i]);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_softmax(cairn_stream *stream, cairn_softmax_kind kind, const cairn_tensor *out,
                           const cairn_tensor *input, int axis) {
    const cairn_tensor *tensors[] = {out, input};
    return launch(stream, "softmax", write_softmax, kind, tensors, 2, axis);
}

cairn_status cairn_softmax_backward(cairn_stream *stream, cairn_softmax_kind kind,
                                    const cairn_tensor *grad_input, const cairn_tensor *grad_out,
                                    const cairn_tensor *out, int axis) {
    const cairn_tensor *tensors[] = {grad_input, grad_out, out};
    return launch(stream, "softmax_backward", write_softmax_backward, kind, tensors, 3, axis);
}
