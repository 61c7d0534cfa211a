/* Optimiser steps. What depends only on the settings is worked out in float64, once for the op. */
#include "cairn/optim.h"
#include "ops/checks.h"
#include "ops/launch.h"
#include "ops/recipe.h"

/* A tensor that is updated takes two arguments: its new value, and then its old one. */
enum { PARAMETER = 0, GRAD = 2, RATE = 4, DECAY, GRAD_SCALE, SKIP, OWN };
enum { MAXIMIZE = 1, DECAYS = 2, NESTEROV = 4, FIRST_STEP = 8, DECOUPLED = 16 };

static cairn_ssa old(cairn_writer *w, int updated) {
    return get(w, updated + 1);
}

static cairn_ssa setting(cairn_writer *w, int argument) {
    return as_type(w, raw(w, argument), CAIRN_F64);
}

static cairn_ssa complement(cairn_writer *w, cairn_ssa value) {
    return minus(w, number_like(w, value, 1), value);
}

static void update(cairn_writer *w, int updated, cairn_ssa value) {
    put(w, updated,
        has(w, SKIP) ? choose(w, truth(w, raw(w, SKIP)), old(w, updated), value) : value);
}

static cairn_ssa gradient(cairn_writer *w) {
    work_like(w, PARAMETER);
    cairn_ssa grad = old(w, GRAD);
    if (has(w, GRAD_SCALE)) {
        grad = over(w, grad, get(w, GRAD_SCALE));
        update(w, GRAD, grad);
    }
    if (variant(w) & MAXIMIZE)
        grad = unary(w, CAIRN_P_NEG, grad);
    if ((variant(w) & (DECAYS | DECOUPLED)) == DECAYS)
        grad = times_plus(w, old(w, PARAMETER), get(w, DECAY), grad);
    return grad;
}

static void descend(cairn_writer *w, cairn_ssa from, cairn_ssa direction, cairn_ssa rate) {
    update(w, PARAMETER, times_plus(w, direction, working(w, unary(w, CAIRN_P_NEG, rate)), from));
}

static void write_sgd(cairn_writer *w) {
    enum { VELOCITY = OWN, MOMENTUM = VELOCITY + 2, DAMPENING };
    cairn_ssa direction = gradient(w);
    if (has(w, VELOCITY)) {
        cairn_ssa velocity = direction;
        if (!(variant(w) & FIRST_STEP))
            velocity = times_plus(w, direction, working(w, complement(w, setting(w, DAMPENING))),
                                  times(w, old(w, VELOCITY), get(w, MOMENTUM)));
        update(w, VELOCITY, velocity);
        direction =
            variant(w) & NESTEROV ? times_plus(w, velocity, get(w, MOMENTUM), direction) : velocity;
    }
    descend(w, old(w, PARAMETER), direction, setting(w, RATE));
}

static void write_adam(cairn_writer *w) {
    enum { MEAN = OWN, VARIANCE = MEAN + 2, PEAK = VARIANCE + 2, COUNT = PEAK + 2 };
    enum { BETA1 = COUNT + 1, BETA2, EPSILON };
    cairn_ssa grad = gradient(w);
    cairn_ssa beta1 = setting(w, BETA1);
    cairn_ssa beta2 = setting(w, BETA2);
    cairn_ssa mean =
        times_plus(w, minus(w, grad, old(w, MEAN)), working(w, complement(w, beta1)), old(w, MEAN));
    cairn_ssa variance = times_plus(w, times(w, grad, working(w, complement(w, beta2))), grad,
                                    times(w, old(w, VARIANCE), working(w, beta2)));
    update(w, MEAN, mean);
    update(w, VARIANCE, variance);
    if (has(w, PEAK)) {
        variance = binary(w, CAIRN_P_MAX, old(w, PEAK), variance);
        update(w, PEAK, variance);
    }
    cairn_ssa mean_bias = complement(w, binary(w, CAIRN_P_POW, beta1, setting(w, COUNT)));
    cairn_ssa variance_bias = complement(w, binary(w, CAIRN_P_POW, beta2, setting(w, COUNT)));
    cairn_ssa unbias = working(w, reciprocal(w, unary(w, CAIRN_P_SQRT, variance_bias)));
    cairn_ssa spread = times_plus(w, unary(w, CAIRN_P_SQRT, variance), unbias, get(w, EPSILON));
    cairn_ssa from = old(w, PARAMETER);
    if ((variant(w) & (DECAYS | DECOUPLED)) == (DECAYS | DECOUPLED))
        from = times(w, from,
                     working(w, complement(w, times(w, setting(w, RATE), setting(w, DECAY)))));
    descend(w, from, over(w, mean, spread), over(w, setting(w, RATE), mean_bias));
}

static cairn_status add_state(cairn_kernel *kernel, const cairn_tensor *state, bool read,
                              bool written) {
    const cairn_op *op = &kernel->op;
    CAIRN_CHECK_OPTIONAL(op->name, state);
    CAIRN_TRY(cairn_check_float(op->name, state));
    CAIRN_TRY(cairn_check_shaped(op->name, state, op->kernel.rank, op->kernel.shape));
    cairn_kernel_output(kernel, written ? state : NULL, CAIRN_PER_POINT);
    cairn_kernel_input(kernel, read ? state : NULL);
    return CAIRN_OK;
}

/* Adds an argument that is a number, or a tensor of one element. */
static cairn_status add_single(cairn_kernel *kernel, cairn_value value) {
    CAIRN_TRY(cairn_check_value(kernel->op.name, value));
    cairn_tensor single;
    if (value.tensor) {
        CAIRN_REQUIRE(cairn_view_count(value.tensor) == 1,
                      "%s: expected one number, not a tensor of shape %s", kernel->op.name,
                      CAIRN_SHAPE_OF(value.tensor));
        single = *value.tensor;
        single.rank = 0;
        value.tensor = &single;
    }
    cairn_kernel_value(kernel, value);
    return CAIRN_OK;
}

static cairn_status add_optional_single(cairn_kernel *kernel, const cairn_tensor *tensor) {
    if (tensor)
        return add_single(kernel, cairn_tensor_value(tensor));
    cairn_kernel_input(kernel, NULL);
    return CAIRN_OK;
}

static cairn_status begin_step(cairn_kernel *kernel, const char *name, cairn_recipe recipe,
                               const cairn_step *step, uint64_t choices) {
    CAIRN_REQUIRE(step, "%s: the step is NULL", name);
    CAIRN_CHECK_TENSORS(name, step->parameter, step->grad);
    choices |= (step->maximize ? MAXIMIZE : 0U) | (step->weight_decay != 0 ? DECAYS : 0U);
    cairn_kernel_begin(kernel, name, recipe, choices, step->parameter, 0);
    CAIRN_TRY(add_state(kernel, step->parameter, true, true));
    CAIRN_TRY(add_state(kernel, step->grad, true, step->grad_scale != NULL));
    CAIRN_TRY(add_single(kernel, step->learning_rate));
    cairn_kernel_real(kernel, step->weight_decay);
    CAIRN_TRY(add_optional_single(kernel, step->grad_scale));
    return add_optional_single(kernel, step->skip);
}

cairn_status cairn_sgd_step(cairn_stream *stream, const cairn_step *step, const cairn_sgd *sgd) {
    CAIRN_REQUIRE_POINTER(sgd);
    cairn_kernel kernel;
    CAIRN_TRY(begin_step(&kernel, "sgd", write_sgd, step,
                         (sgd->nesterov ? NESTEROV : 0U) | (sgd->first_step ? FIRST_STEP : 0U)));
    CAIRN_TRY(add_state(&kernel, sgd->velocity, !sgd->first_step || step->skip, true));
    cairn_kernel_real(&kernel, sgd->momentum);
    cairn_kernel_real(&kernel, sgd->dampening);
    return cairn_kernel_launch(&kernel, stream, NULL);
}

cairn_status cairn_adam_step(cairn_stream *stream, const cairn_step *step, const cairn_adam *adam) {
    CAIRN_REQUIRE_POINTER(adam);
    CAIRN_CHECK_TENSORS("adam", adam->mean, adam->variance);
    cairn_kernel kernel;
    CAIRN_TRY(
        begin_step(&kernel, "adam", write_adam, step, adam->decoupled_decay ? DECOUPLED : 0U));
    CAIRN_TRY(add_state(&kernel, adam->mean, true, true));
    CAIRN_TRY(add_state(&kernel, adam->variance, true, true));
    CAIRN_TRY(add_state(&kernel, adam->max_variance, true, true));
    CAIRN_TRY(add_single(&kernel, adam->count));
    cairn_kernel_real(&kernel, adam->beta1);
    cairn_kernel_real(&kernel, adam->beta2);
    cairn_kernel_real(&kernel, adam->epsilon);
    return cairn_kernel_launch(&kernel, stream, NULL);
}
