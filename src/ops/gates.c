/* SwiGLU and rotary embeddings: pointwise programs over two halves of an axis. */
#include "cairn/nn.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"

static void write_swiglu(cairn_writer *w) {
    enum { OUT, GATE, VALUE };
    work_like(w, OUT);
    cairn_ssa gate = get(w, GATE);
    put(w, OUT, times(w, over(w, gate, sigmoid_divisor(w, gate)), get(w, VALUE)));
}

static void write_swiglu_backward(cairn_writer *w) {
    enum { GRAD_GATE, GRAD_VALUE, GRAD_OUT, GATE, VALUE };
    work_like(w, GRAD_GATE);
    cairn_ssa gate = get(w, GATE);
    cairn_ssa open = reciprocal(w, sigmoid_divisor(w, gate));
    cairn_ssa grad = times(w, get(w, GRAD_OUT), open);
    cairn_ssa slope = times_plus(w, gate, minus(w, number(w, 1), open), number(w, 1));
    put(w, GRAD_GATE, times(w, times(w, grad, get(w, VALUE)), slope));
    put(w, GRAD_VALUE, times(w, grad, gate));
}

/* Each name below stands for two arguments, one for each member of a pair. The variant says
 * whether the rotation is transposed. */
static void write_rotary(cairn_writer *w) {
    enum { OUT = 0, INPUT = 2, COSINE = 4, SINE = 6 };
    work_like(w, OUT);
    cairn_ssa x = get(w, INPUT);
    cairn_ssa y = get(w, INPUT + 1);
    cairn_ssa falling = unary(w, CAIRN_P_NEG, get(w, SINE));
    cairn_ssa rising = get(w, SINE + 1);
    put(w, OUT, times_plus(w, y, variant(w) ? rising : falling, times(w, x, get(w, COSINE))));
    put(w, OUT + 1,
        times_plus(w, x, variant(w) ? falling : rising, times(w, y, get(w, COSINE + 1))));
}

/* The outputs come first. */
static cairn_status launch_alike(cairn_stream *stream, const char *name, cairn_recipe recipe,
                                 const cairn_tensor *const *tensors, int outputs, int count) {
    CAIRN_TRY(cairn_check_alike(name, tensors, count));
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, recipe, 0, tensors[0], 0);
    for (int i = 0; i < outputs; i++)
        cairn_kernel_output(&kernel, tensors[i], CAIRN_PER_POINT);
    for (int i = outputs; i < count; i++)
        cairn_kernel_input(&kernel, tensors[i]);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_swiglu(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *gate,
                          const cairn_tensor *value) {
    const cairn_tensor *tensors[] = {out, gate, value};
    return launch_alike(stream, "swiglu", write_swiglu, tensors, 1, CAIRN_LENGTH(tensors));
}

cairn_status cairn_swiglu_backward(cairn_stream *stream, const cairn_tensor *grad_gate,
                                   const cairn_tensor *grad_value, const cairn_tensor *grad_out,
                                   const cairn_tensor *gate, const cairn_tensor *value) {
    const cairn_tensor *tensors[] = {grad_gate, grad_value, grad_out, gate, value};
    return launch_alike(stream, "swiglu_backward", write_swiglu_backward, tensors, 2,
                        CAIRN_LENGTH(tensors));
}

/* The first or second members of the last axis's pairs. */
static cairn_tensor members(cairn_tensor view, int which, bool interleaved) {
    int last = view.rank - 1;
    view.shape[last] /= 2;
    view.offset += which * view.strides[last] * (interleaved ? 1 : view.shape[last]);
    view.strides[last] *= interleaved && view.shape[last] > 1 ? 2 : 1;
    return view;
}

cairn_status cairn_rotary(cairn_stream *stream, const cairn_tensor *out, const cairn_tensor *input,
                          const cairn_tensor *cosine, const cairn_tensor *sine, unsigned flags) {
    const char *name = "rotary";
    const cairn_tensor *tensors[] = {out, input, cosine, sine};
    CAIRN_CHECK_TENSORS(name, out, input, cosine, sine);
    CAIRN_REQUIRE(flags <= (CAIRN_ROTARY_INTERLEAVED | CAIRN_ROTARY_TRANSPOSED),
                  "%s: %u has unknown flags", name, flags);
    CAIRN_TRY(cairn_check_shaped(name, out, input->rank, input->shape));
    int64_t width = input->rank > 0 ? input->shape[input->rank - 1] : 1;
    CAIRN_REQUIRE(width % 2 == 0, "%s: the last axis of %s should be even", name,
                  CAIRN_SHAPE_OF(input));
    cairn_tensor halves[2 * CAIRN_LENGTH(tensors)];
    for (int i = 0; i < CAIRN_LENGTH(halves); i++) {
        const cairn_tensor *view = tensors[i / 2];
        CAIRN_TRY(cairn_check_float(name, view));
        CAIRN_REQUIRE(view->rank > 0 && view->shape[view->rank - 1] == width &&
                          cairn_view_broadcasts_to(view, input->rank, input->shape),
                      "%s: %s should broadcast to %s, and have its last axis", name,
                      CAIRN_SHAPE_OF(view), CAIRN_SHAPE_OF(input));
        halves[i] = members(*view, i % 2, flags & CAIRN_ROTARY_INTERLEAVED);
    }
    cairn_kernel kernel;
    cairn_kernel_begin(&kernel, name, write_rotary, flags & CAIRN_ROTARY_TRANSPOSED, halves, 0);
    cairn_kernel_output(&kernel, &halves[0], CAIRN_PER_POINT);
    cairn_kernel_output(&kernel, &halves[1], CAIRN_PER_POINT);
    for (int i = 2; i < CAIRN_LENGTH(halves); i++)
        cairn_kernel_input(&kernel, &halves[i]);
    return cairn_kernel_launch(&kernel, stream, NULL);
}
